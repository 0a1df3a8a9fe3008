// In place of a GroupAccumulator, for two-level scales and so few tokens that an MMA's columns hold
// four copies of them.
//
// Four lanes would then decode the same scales, and apply them to the same sums. Instead each copy
// keeps the activations of one group in four, and is zero for the others. One accumulator then has
// the sums of four groups in different lanes, and each lane decodes only its own group's scale.
#pragma once

#include "codegen/device/weights/unpacked_tile.h"

namespace fpx {

// Spec::kBlockM is Unit::kLaneTokens.
template <class Spec, int kTiles, class Unit = Mma>
struct GroupColumns {
  using WeightFragment = typename UnpackedTile<Spec>::WeightFragment;
  using Accumulator = typename Unit::Accumulator;
  static constexpr int kCopies = 4;
  static constexpr bool kHasOffsets = Spec::layout().zero_kind == ZeroKind::offset;
  static constexpr int kGroupSteps = Spec::layout().group_size / kStepK;
  static constexpr int kRoundSlices = kCopies * kGroupSteps / Unit::kSliceSteps;
  static constexpr int kAccSize = sizeof(Accumulator) / 4;
  static_assert(Unit::kM == kCopies * Spec::kBlockM && kCopies * kGroupSteps <= kSteps);

  Accumulator partial[kTiles + kHasOffsets];

  FPX_INLINE static int lane() { return u32(thread_index()) % kLanes; }

  template <int kSlice>
  FPX_INLINE static typename Unit::XFragment own_part(typename Unit::XFragment x) {
    const u32 copy = u32(Unit::fragment_token(lane(), 0)) / Spec::kBlockM;
    FPX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 step = (4 * kSlice + i) * Unit::kSliceSteps / 4;
      x.word[i] = step / kGroupSteps % kCopies == copy ? x.word[i] : 0;
    }
    return x;
  }

  template <int kFirstGroup>
  FPX_INLINE void end_round(const UnpackedTile<Spec>& weights, int tile, Accumulator& acc) const {
    const u32 copy = u32(Unit::acc_token(lane(), 0)) / Spec::kBlockM;
    FPX_UNROLL
    for (int i = 0; i < kAccSize; ++i) {
      const int row = Unit::lane_row(i);
      acc[i] += partial[tile][i] * weights.params.template one_of_four<0, kFirstGroup>(row, copy);
      if constexpr (kHasOffsets) {
        acc[i] -=
            partial[kTiles][i] * weights.params.template one_of_four<1, kFirstGroup>(row, copy);
      }
      acc[i] = keep_here(acc[i]);
    }
  }

  template <int kSlice, int>
  FPX_INLINE void add(const UnpackedTile<Spec> (&weights)[kTiles],
                      const WeightFragment (&pairs)[kTiles], const typename Unit::XFragment& x,
                      Accumulator (&acc)[kTiles][1]) {
    WeightFragment ones;
    FPX_UNROLL
    for (int i = 0; i < 4 * Unit::kLaneRows; ++i) ones[i / 4][i % 4] = PairDecoder<Spec>::kOnes;
    const typename Unit::XFragment own = own_part<kSlice>(x);
    FPX_UNROLL
    for (int tile = 0; tile < kTiles + kHasOffsets; ++tile) {
      if constexpr (kSlice % kRoundSlices == 0) {
        FPX_UNROLL
        for (int i = 0; i < kAccSize; ++i) partial[tile][i] = 0;
      }
      const WeightFragment* const operand = tile < kTiles ? pairs + tile : &ones;
      Unit::template multiply<typename Spec::Input>(*operand, own, partial[tile]);
    }
    if constexpr ((kSlice + 1) % kRoundSlices == 0) {
      FPX_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        end_round<kSlice / kRoundSlices * kCopies>(weights[tile], tile, acc[tile][0]);
      }
    }
  }

  // After the main loop. Each copy then has the whole sums.
  FPX_INLINE static void add_copies(Accumulator (&acc)[kTiles][1]) {
    FPX_UNROLL
    for (int i = 0; i < kTiles * kAccSize; ++i) {
      float sum = acc[i / kAccSize][0][i % kAccSize];
      sum += shuffle(sum, lane() ^ Unit::kTokenLanes);
      sum += shuffle(sum, lane() ^ 2 * Unit::kTokenLanes);
      acc[i / kAccSize][0][i % kAccSize] = sum;
    }
  }
};

}  // namespace fpx
