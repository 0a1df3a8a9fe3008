// A thread block's tile of the output: its coordinates, its weights, and its epilogue.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/common/epilogues.h"
#include "codegen/device/common/items.h"
#include "codegen/device/weights/unpacked_tile.h"

namespace fpx {

template <class Spec, int kBlockN>
struct OutputBlock {
  using Value = typename Spec::Value;
  using Arguments = LinearArguments<Spec::kSegments>;

  static constexpr int kOperands = Spec::Epilogue::kOperands;
  static constexpr int kKTiles = ceil_div(Spec::kK, kTileK);

  struct RowParams {
    float scale[kOperands];
    Value bias[kOperands];
  };

  // The epilogue's inputs for one token and kCount adjacent rows.
  template <int kCount>
  struct TokenParams {
    float scale;
    Items<Value, kCount> gate, residual;
  };

  const EpilogueInputs& fused;
  Segment segment[kOperands];
  bool has_bias[kOperands];
  int size_n;     // of the block's segment
  int first_row;  // of the block, in its segment
  i64 first_token;
  int last_token;  // counted from the first

  FPX_INLINE OutputBlock(const Arguments& args, int n_block, int m_block)
      : fused(args.fused),
        first_token(i64{m_block} * Spec::kBlockM),
        last_token(smaller<i64>(args.size_m - first_token, Spec::kBlockM) - 1) {
    int first_block = 0;
    int index = 0;
    static_for<Spec::kSegments / kOperands>([&](auto output) {
      constexpr int kFirst = decltype(output)::value * kOperands;
      constexpr int kSegmentN = Spec::size_n(kFirst);
      if (kFirst == 0 || n_block >= first_block) {
        size_n = kSegmentN;
        first_row = (n_block - first_block) * kBlockN;
        index = kFirst;
      }
      first_block += ceil_div(kSegmentN, kBlockN);
    });
    FPX_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      segment[i] = args.segment[index + i];
      has_bias[i] = (Spec::kBiasMask >> (index + i) & 1) != 0;
    }
  }

  // The row of x that a token reads, counted from that of the first token.
  FPX_INLINE static int x_row(int token) { return token; }

  // The last strip may reach past N.
  FPX_INLINE bool is_past_n() const { return first_row >= size_n; }

  // Rows that are a multiple of 4 KiB apart meet in one memory channel. So neighbouring blocks
  // start at different K tiles, and wrap around. A tile past K stays there.
  FPX_INLINE int staggered(int k_tile) const {
    if (Spec::kStaggerTiles == 1 || k_tile >= kKTiles) return k_tile;
    const int moved = k_tile + u32(first_row) / kBlockN % Spec::kStaggerTiles;
    return moved < kKTiles ? moved : moved - kKTiles;
  }

  // The weight tile for accumulator tile `tile` of a wave that starts `row` rows into the block.
  // Past N it is clamped to the last tile, and the results are never stored.
  FPX_INLINE TileCoord tile_coord(int row, int tile, int k_tile) const {
    const int n_tile =
        smaller((first_row + row) / kTileN + tile % Spec::kNTiles, (size_n - 1) / kTileN);
    return {segment[tile / Spec::kNTiles].weight, n_tile, k_tile};
  }

  FPX_INLINE RowParams load_params(int row) const {
    const int inside = smaller(first_row + row, size_n - 1);
    RowParams params{};
    FPX_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      params.scale[i] = PackedTile<Spec>::row_scale(segment[i].weight, inside);
      if (has_bias[i]) params.bias[i] = static_cast<const Value*>(segment[i].bias)[inside];
    }
    return params;
  }

  FPX_INLINE float token_scale(int token) const {
    return kIsByte<typename Spec::Input> ? fused.x_scales[first_token + token] : 1;
  }

  // All must lie inside the output, and kCount must divide N.
  template <int kCount>
  FPX_INLINE TokenParams<kCount> load_token_params(int token, int row) const {
    const auto at_row = [&](const Value* values) {
      return *reinterpret_cast<const Items<Value, kCount>*>(values + first_row + row);
    };
    TokenParams<kCount> params{};
    params.scale = token_scale(token);
    if constexpr (Spec::kHasGate) params.gate = at_row(fused.gates<Value>(first_token + token));
    if constexpr (Spec::kHasResidual) {
      params.residual = at_row(fused.residuals<Value>(first_token + token));
    }
    return params;
  }

  FPX_INLINE static float scaled(float sum, float row_scale, float token_scale, float bias = -0.F) {
    if constexpr (!Spec::kRoundsWeights) {
      // Undoes the decoder's exponent bias. Doing so on the row's scale is cheaper, but a scale
      // that suits bfloat16 could overflow.
      (kSame<Value, Float16> ? row_scale : sum) *= power_of_two(-decoded_exponent<Spec>());
    }
    if constexpr (kIsByte<typename Spec::Input>) sum *= token_scale;
    return sum * row_scale + bias;
  }

  // With low-rank terms, the accumulators have their scales already.
  FPX_INLINE static float activate(const float (&acc)[kOperands], const RowParams& row,
                                   float token_scale) {
    float operands[kOperands];
    FPX_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      const float bias = to_float(row.bias[i]);
      operands[i] =
          Spec::kHasLowRank ? acc[i] + bias : scaled(acc[i], row.scale[i], token_scale, bias);
    }
    return Spec::Epilogue::apply(operands);
  }

  // `index` says which of the token's rows this is.
  template <int kCount>
  FPX_INLINE static float combine(float output, const TokenParams<kCount>& token, int index) {
    return fpx::combine<Spec::kHasGate, Spec::kHasResidual>(output, token.gate.of[index],
                                                            token.residual.of[index]);
  }

  template <int kCount>
  FPX_INLINE static float finish(const float (&acc)[kOperands], const RowParams& row,
                                 const TokenParams<kCount>& token, int index) {
    return combine(activate(acc, row, token.scale), token, index);
  }

  FPX_INLINE Value* out(int token, int row) const {
    const int stride = Spec::kConcatenatedN == 0 ? size_n : Spec::kConcatenatedN;
    return static_cast<Value*>(segment[0].out) + (first_token + token) * stride + first_row + row;
  }

  // An ExpertBlock finds the place among the token's parameters.
  template <int kCount>
  FPX_INLINE Value* out(int token, int row, const TokenParams<kCount>&) const {
    return out(token, row);
  }
};

}  // namespace fpx
