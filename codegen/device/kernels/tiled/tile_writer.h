// The end of a block of the tiled kernel: its outputs, or the partial sums of its part of K.
//
// Each wave transposes its results through shared memory, Spec::kPassM tokens at a time, so that a
// lane has adjacent rows and stores 16 bytes.
#pragma once

#include "codegen/device/gemm/wave_accumulator.h"
#include "codegen/device/kernels/tiled/work.h"

namespace fpx {

template <class Spec>
struct TileWriter {
  using Value = typename Spec::Value;
  using Block = TiledBlock<Spec>;
  using Accumulator = WaveAccumulator<Spec>;

  static constexpr int kOperands = Block::kOperands;
  static constexpr int kWaveN = Spec::kNTiles * kTileN;
  static constexpr int kBlockN = Spec::kWaves * kWaveN;
  static constexpr int kStoreN = 16 / sizeof(Value);
  static constexpr int kTokensAtOnce = kLanes * kStoreN / kWaveN;  // of a wave
  static_assert(Spec::kThreads == Spec::kWaves * kLanes && kLanes * kStoreN % kWaveN == 0);
  static_assert(Spec::kBlockM % Spec::kPassM == 0);

  using Quad = Items<float, 4>;
  struct Sums {
    Quad quads[kOperands][kStoreN / 4];
  };
  struct RowParams {
    typename Block::RowParams of[kStoreN];
  };

  FPX_INLINE static constexpr bool has_whole_vectors() {
    for (int i = 0; i < Spec::kSegments; ++i) {
      if (Spec::size_n(i) % kStoreN != 0) return false;
    }
    return true;
  }

  const Block& block;
  const Work<Spec>& work;
  float* partials;  // [split tiles, kSplitK, kBlockM, kOperands, kBlockN]

  const int lane = thread_index() % kLanes;
  const int wave = wave_uniform(thread_index() / kLanes);
  u8* const shared = keep_as_base(shared_memory() + wave * Spec::kPassM * Spec::kTokenBytes);
  // The first of the lane's outputs.
  const int own_token = lane * kStoreN / kWaveN;
  const int own_column = lane * kStoreN % kWaveN;
  const int own_row = wave * kWaveN + own_column;

  FPX_INLINE Quad& partial(int split, int token, int operand, int row) const {
    const u32 line = (work.split_tile * Spec::kSplitK + split) * Spec::kBlockM + token;
    return *reinterpret_cast<Quad*>(partials + ((line * kOperands + operand) * kBlockN + row));
  }

  FPX_INLINE const Quad& transposed(int token, int operand, int column) const {
    return *reinterpret_cast<const Quad*>(
        Accumulator::shared_result(shared, token, operand * kWaveN + column));
  }

  FPX_INLINE RowParams load_row_params() const {
    RowParams params;
    FPX_UNROLL
    for (int j = 0; j < kStoreN; ++j) params.of[j] = block.load_params(own_row + j);
    return params;
  }

  template <class TokenParams>
  FPX_INLINE static float output(const Sums& sums, int j, const RowParams& rows,
                                 const TokenParams& token, int index) {
    float operands[kOperands];
    FPX_UNROLL
    for (int i = 0; i < kOperands; ++i) operands[i] = sums.quads[i][j / 4].of[j % 4];
    return Block::finish(operands, rows.of[j], token, index);
  }

  // Writes the lane's outputs of kCount tokens, kStride apart. All loads come before the first
  // store, which they could not pass. quad_of(token, operand, column) gives four sums.
  template <int kCount, int kStride, class QuadOf>
  FPX_INLINE void write_tokens(int first, int last, const RowParams& rows, QuadOf quad_of) const {
    const int inside = block.size_n - block.first_row - own_row;
    if (inside <= 0) return;
    Sums sums[kCount];
    typename Block::template TokenParams<kStoreN> params[kCount];
    FPX_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const int token = smaller(first + n * kStride, last);
      if constexpr (has_whole_vectors()) {
        params[n] = block.template load_token_params<kStoreN>(token, own_row);
      }
      FPX_UNROLL
      for (int i = 0; i < kOperands * kStoreN / 4; ++i) {
        sums[n].quads[i / 2][i % 2] = quad_of(token, i / 2, own_column + i % 2 * 4);
      }
    }
    FPX_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const int token = first + n * kStride;
      if constexpr (has_whole_vectors()) {
        Words<4> words;
        FPX_UNROLL
        for (int j = 0; j < kStoreN; j += 2) {
          words.word[j / 2] = round_to_pair<Value>(output(sums[n], j, rows, params[n], j),
                                                   output(sums[n], j + 1, rows, params[n], j + 1));
        }
        if (token <= last) store_words(block.out(token, own_row, params[n]), words);
      } else {
        FPX_UNROLL
        for (int j = 0; j < kStoreN; ++j) {
          if (j >= inside) continue;
          const auto own = block.template load_token_params<1>(token, own_row + j);
          block.out(token, own_row, own)[j] = round_to<Value>(output(sums[n], j, rows, own, 0));
        }
      }
    }
  }

  // The same for the tokens from `first` to `last`, of which there are at most kMost.
  template <int kMost, int kStride, int kLoadsEach, class QuadOf>
  FPX_INLINE void write_all(int first, int last, const RowParams& rows, QuadOf quad_of) const {
    // A batch's loads must fit the registers.
    constexpr int kFitting = larger(8 / (kLoadsEach * kOperands), 1);
    constexpr int kBatch = has_whole_vectors() ? smaller(kMost, kFitting) : 1;
    _Pragma("unroll 1") for (int n = 0; n < kMost; n += kBatch) {
      if (first + n * kStride > last) break;
      write_tokens<kBatch, kStride>(first + n * kStride, last, rows, quad_of);
    }
  }

  // Calls write(first, last) while those tokens are in shared memory.
  template <class Write>
  FPX_INLINE void in_passes(const Accumulator& acc, Write write) const {
    static_for<Spec::kBlockM / Spec::kPassM>([&](auto pass) {
      constexpr int kFirst = decltype(pass)::value * Spec::kPassM;
      acc.template store_results<Spec::kPassM, Mma::kLaneRows>(shared, kFirst, lane);
      sync_wave();
      write(kFirst, smaller(kFirst + Spec::kPassM - 1, block.last_token));
      sync_wave();
    });
  }

  FPX_INLINE void write_outputs(const Accumulator& acc) const {
    const RowParams rows = load_row_params();
    in_passes(acc, [&](int first, int last) FPX_LAMBDA {
      write_all<ceil_div(Spec::kPassM, kTokensAtOnce), kTokensAtOnce, 2>(
          first + own_token, last, rows, [&](int token, int operand, int column) FPX_LAMBDA {
            return transposed(token - first, operand, column);
          });
    });
  }

  FPX_INLINE void write_partial_sums(const Accumulator& acc) const {
    constexpr int kTokenQuads = kOperands * kWaveN / 4;
    in_passes(acc, [&](int first, int last) FPX_LAMBDA {
      FPX_UNROLL
      for (int i = 0; i < Spec::kPassM * kTokenQuads; i += kLanes) {
        const int token = u32(i + lane) / kTokenQuads;
        const int operand = u32(i + lane) % kTokenQuads * 4 / kWaveN;
        const int column = u32(i + lane) * 4 % kWaveN;
        const Quad sums = transposed(token, operand, column);
        if (first + token <= last) {
          partial(work.split, first + token, operand, wave * kWaveN + column) = sums;
        }
      }
    });
  }

  // The blocks of a tile share out its tokens.
  FPX_INLINE void reduce_splits() const {
    constexpr int kStride = Spec::kSplitK * kTokensAtOnce;
    const auto total = [&](int token, int operand, int column) FPX_LAMBDA {
      Quad sums = partial(0, token, operand, wave * kWaveN + column);
      FPX_UNROLL
      for (int split = 1; split < Spec::kSplitK; ++split) {
        const Quad next = partial(split, token, operand, wave * kWaveN + column);
        FPX_UNROLL
        for (int j = 0; j < 4; ++j) sums.of[j] += next.of[j];
      }
      return sums;
    };
    write_all<ceil_div(Spec::kBlockM, kStride), kStride, Spec::kSplitK>(
        work.split * kTokensAtOnce + own_token, block.last_token, load_row_params(), total);
  }
};

}  // namespace fpx
