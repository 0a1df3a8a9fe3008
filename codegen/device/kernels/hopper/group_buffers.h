// Double-buffered accumulators for quantization groups: wgmma fills one, while the other is scaled
// and added to the main accumulator. An offset needs the sum of the group's activations, which one
// more wgmma with a weight of ones gives.
#pragma once

#include "codegen/device/arch/nvidia/hopper.h"
#include "codegen/device/weights/unpacked_tile.h"

namespace fpx {

template <class Spec, int kTiles>
struct GroupBuffers {
  static constexpr int kSlices = Spec::layout().group_size / kStepK;
  static constexpr int kAccSize = Spec::kBlockM / 2;
  static constexpr bool kHasOffsets = Spec::layout().zero_kind == ZeroKind::offset;
  using Accumulator = typename Spec::Sum[kTiles][kAccSize];

  Accumulator acc[2] = {};
  typename Spec::Sum sums[2][1][kAccSize] = {};
  float scales[kTiles][2] = {};  // of the older group
  float offsets[kTiles][2] = {};
  u32 ones[2][2];

  FPX_INLINE Accumulator& of_slice(int slice) { return acc[slice / kSlices % 2]; }
  FPX_INLINE auto& sums_of_slice(int slice) { return sums[slice / kSlices % 2][0]; }

  // ptxas must not know that `zero` is 0, or it would make the ones anew while a wgmma reads them.
  FPX_INLINE void start(u32 zero) {
    fence_operands(of_slice(kSteps - 1));
    if constexpr (kHasOffsets) {
      fence_operands(sums[(kSteps - 1) / kSlices % 2]);
      FPX_UNROLL
      for (int i = 0; i < 4; ++i) {
        ones[i / 2][i % 2] = PairDecoder<Spec>::kOnes + (zero << i);
        fence_operand(ones[i / 2][i % 2]);
      }
    }
  }

  // The wgmmas of this slice's group must be done.
  FPX_INLINE void end_group(int slice, Accumulator& totals) {
    Accumulator& done = of_slice(slice);
    fence_operands(done);
    if constexpr (kHasOffsets) fence_operands(sums[slice / kSlices % 2]);
    FPX_UNROLL
    for (int i = 0; i < kTiles * kAccSize; ++i) {
      const int tile = i / kAccSize;
      const int element = i % kAccSize;
      totals[tile][element] += done[tile][element] * scales[tile][Mma::lane_row(element)];
      if constexpr (kHasOffsets) {
        totals[tile][element] +=
            sums_of_slice(slice)[element] * offsets[tile][Mma::lane_row(element)];
      }
    }
    fence_operands(totals);
  }

  template <int kSlice>
  FPX_INLINE void begin_group(const UnpackedTile<Spec> (&weights)[kTiles]) {
    FPX_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      scales[i / 2][i % 2] = weights[i / 2].params.template scale<kSlice>(i % 2);
      if constexpr (kHasOffsets) {
        offsets[i / 2][i % 2] = weights[i / 2].params.template zero<kSlice>(i % 2);
      }
    }
  }
};

}  // namespace fpx
