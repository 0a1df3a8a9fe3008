// Adds each segment's low-rank term, such as a LoRA's, to a wave's accumulators.
//
// The term has no row scale, so the accumulators take theirs first. A rank is only a few slices
// long, and both operands go from global memory straight to the MMA. Any order of k serves that is
// the same for both, so a lane takes adjacent ones.
#pragma once

#include "codegen/device/gemm/output_block.h"

namespace fpx {

// acc_of(tile, m_tile) is an accumulator of `Unit`, and token_of(i) is the block's token that the
// wave holds as its i-th. The wave's rows start at first_row in the block.
template <class Spec, class Unit, int kMTiles, class Block, class AccOf, class TokenOf>
struct LowRankAdder {
  using Value = typename Spec::Value;
  static constexpr int kWords = 2 * Unit::kSliceSteps * Unit::kLaneQuarters;  // of a lane's row
  static constexpr int kSliceK = Unit::kSliceSteps * kStepK;
  static constexpr int kAccSize = sizeof(typename Unit::Accumulator) / 4;

  struct alignas(smaller(4 * kWords, 16)) Run {
    u32 word[kWords];
  };

  const Block& block;
  int first_row;
  AccOf acc_of;
  TokenOf token_of;
  const int lane = thread_index() % kLanes;

  FPX_INLINE int token(int m_tile, int index) const {
    return smaller<int>(token_of(m_tile * Unit::kM + index), block.last_token);
  }

  FPX_INLINE int row(int tile, int lane_row) const {
    return first_row + tile % Spec::kNTiles * kTileN + Unit::first_row(lane) + lane_row;
  }

  // scale_of(tile, lane_row) is what is left of that row's scale.
  template <class ScaleOf>
  FPX_INLINE void apply_scales(ScaleOf scale_of) const {
    FPX_UNROLL
    for (int tile = 0; tile < Block::kOperands * Spec::kNTiles; ++tile) {
      FPX_UNROLL
      for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        FPX_UNROLL
        for (int i = 0; i < kAccSize; ++i) {
          auto& acc = acc_of(tile, m_tile);
          const float token_scale = block.token_scale(token(m_tile, Unit::acc_token(lane, i)));
          acc[i] = Block::scaled(keep_in_all_lanes(acc[i]), scale_of(tile, Unit::lane_row(i)),
                                 token_scale);
        }
      }
    }
  }

  // Past the rank, a lane repeats its last run of `low`, and multiplies it by zeros.
  FPX_INLINE void add_slice(int operand, int slice) const {
    const LowRankTerm& term = block.segment[operand].low_rank;
    const int own_k =
        slice * kSliceK + Unit::first_quarter(lane) / Unit::kLaneQuarters * 2 * kWords;
    const int rank = static_cast<int>(term.rank);
    const int k = smaller(own_k, rank - 2 * kWords);
    u32 pairs[Spec::kNTiles][Unit::kLaneRows][kWords];
    FPX_UNROLL
    for (int i = 0; i < Spec::kNTiles * Unit::kLaneRows; ++i) {
      const int tile = i / Unit::kLaneRows;
      const int inside =
          smaller(block.first_row + row(tile, i % Unit::kLaneRows), block.size_n - 1);
      const Run run = *reinterpret_cast<const Run*>(static_cast<const Value*>(term.up) +
                                                    i64{inside} * rank + k);
      FPX_UNROLL
      for (int j = 0; j < kWords; ++j)
        pairs[tile][i % Unit::kLaneRows][j] = own_k < rank ? run.word[j] : 0;
    }
    // Or every token's offset is computed before the loop, beside full accumulators, and spills.
    const int zero = slice >> 24;
    const Value* const low =
        static_cast<const Value*>(term.low) + block.first_token * term.low_stride;
    FPX_UNROLL
    for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      typename Unit::XFragment x;
      FPX_UNROLL
      for (int i = 0; i < int{sizeof x / sizeof(Run)}; ++i) {
        const u32 offset =
            token(m_tile, Unit::fragment_token(lane, i) + zero) * u32(term.low_stride) + k;
        const Run run = *reinterpret_cast<const Run*>(low + offset);
        FPX_UNROLL
        for (int j = 0; j < kWords; ++j) reinterpret_cast<u32*>(&x)[i * kWords + j] = run.word[j];
      }
      FPX_UNROLL
      for (int tile = 0; tile < Spec::kNTiles; ++tile) {
        auto& acc = acc_of(operand * Spec::kNTiles + tile, m_tile);
        if constexpr (Unit::kTakesOnlyFloat16Weights) {
          Unit::template multiply<Value, Value>(pairs[tile], x, acc);
          // Or the compiler widens all operands first, and spills.
          FPX_UNROLL
          for (float& sum : acc) sum = keep_here(sum);
          schedule_barrier();
        } else {
          Unit::template multiply<Value>(pairs[tile], x, acc);
        }
      }
    }
  }

  // Waves that share their outputs may share the slices too.
  FPX_INLINE void add(int first_slice = 0, int slice_step = 1) const {
    FPX_UNROLL
    for (int operand = 0; operand < Block::kOperands; ++operand) {
      const int rank = static_cast<int>(block.segment[operand].low_rank.rank);
      _Pragma("unroll 1") for (int slice = first_slice; slice * kSliceK < rank;
                               slice += slice_step) {
        add_slice(operand, slice);
      }
    }
  }
};

// For a WaveAccumulator. Of the blocks that split K, only the first one `adds`.
template <class Spec, class Accumulator, class Block>
FPX_INLINE void add_low_rank(Accumulator& sums, const Block& block, int first_row, bool adds,
                             int first_slice = 0, int slice_step = 1) {
  const auto acc_of = [&](int tile, int m_tile)
                          FPX_LAMBDA -> Mma::Accumulator& { return sums.acc[tile][m_tile]; };
  const auto token_of = [](int index) FPX_LAMBDA { return index; };
  const LowRankAdder<Spec, Mma, Accumulator::kMTiles, Block, decltype(acc_of), decltype(token_of)>
      adder{block, first_row, acc_of, token_of};
  adder.apply_scales([&](int tile, int lane_row) FPX_LAMBDA {
    return block.load_params(adder.row(tile, lane_row)).scale[tile / Spec::kNTiles];
  });
  if (adds) adder.add(first_slice, slice_step);
}

}  // namespace fpx
