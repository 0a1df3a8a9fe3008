// Which outputs a block owns, where their weights are, and how a sum becomes an output.
//
// Blocks start in groups of Spec::kGroup along N that go through all tokens together, so that the
// blocks that run at one time share both weights and activations in the caches.
#pragma once

#include "arguments.h"
#include "epilogues.h"
#include "pair_decoder.h"

namespace fpx {

template <class Spec, int kBlockRows>
struct OutputBlock {
  using Value = typename Spec::Value;
  static constexpr int kOperands = Spec::Epilogue::kOperands;
  static constexpr int kDepthTiles = ceil_div(Spec::kDepth, kTileDepth);

  struct RowTerms {
    float scale[kOperands];
    Value bias[kOperands];
  };

  Segment segment[kOperands];
  bool has_bias[kOperands];
  int rows;       // of the block's segment
  int first_row;  // of the block, in its segment
  i64 first_token = i64{block_x()} / Spec::kGroup * Spec::kTokens;

  // Constant indices keep the arguments out of scratch memory.
  FPX_INLINE explicit OutputBlock(const LinearArguments<Spec::kSegments>& args) {
    const int block = block_y() * Spec::kGroup + block_x() % Spec::kGroup;
    int first_block = 0;
    static_for<Spec::kSegments / kOperands>([&](auto output) {
      constexpr int kFirst = decltype(output)::value * kOperands;
      constexpr int kRows = Spec::rows(kFirst);
      if (kFirst == 0 || block >= first_block) {
        rows = kRows;
        first_row = (block - first_block) * kBlockRows;
        FPX_UNROLL
        for (int i = 0; i < kOperands; ++i) {
          segment[i] = args.segment[kFirst + i];
          has_bias[i] = (Spec::kBiasMask >> (kFirst + i) & 1) != 0;
        }
      }
      first_block += ceil_div(kRows, kBlockRows);
    });
  }

  // The last group may have blocks to spare.
  FPX_INLINE bool is_spare() const { return first_row >= rows; }

  // Tile `tile` of a WaveSums that starts `row` rows into the block. Past N this repeats the last
  // one, whose sums are dropped.
  FPX_INLINE TilePlace tile_place(int row, int tile, int depth_tile) const {
    const int row_tile =
        smaller((first_row + row) / kTileRows + tile % Spec::kRowTiles, (rows - 1) / kTileRows);
    return {segment[tile / Spec::kRowTiles].weight, row_tile, depth_tile};
  }

  FPX_INLINE RowTerms load_terms(int row) const {
    const int inside = smaller(first_row + row, rows - 1);
    RowTerms terms{};
    FPX_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      terms.scale[i] = PackedTile<Spec>::row_scale(segment[i].weight, inside);
      if (has_bias[i]) terms.bias[i] = static_cast<const Value*>(segment[i].bias)[inside];
    }
    return terms;
  }

  FPX_INLINE static Value finish(const float (&sums)[kOperands], const RowTerms& terms) {
    float operands[kOperands];
    FPX_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      operands[i] = sums[i] * power_of_two(-PairDecoder<Spec>::kExponent) * terms.scale[i] +
                    to_float(terms.bias[i]);
    }
    return round_to<Value>(Spec::Epilogue::apply(operands));
  }

  FPX_INLINE Value* out(int token, int row) const {
    return static_cast<Value*>(segment[0].out) + (first_token + token) * rows + first_row + row;
  }
};

}  // namespace fpx
