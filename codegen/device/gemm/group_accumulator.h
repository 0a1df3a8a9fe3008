// A second accumulator, for the quantization group that the main loop is in.
//
// A code times its group's scale is not exact in 16 bits. So the MMA multiplies the bare codes, and
// at the group's end the result is scaled in float32 and added to the main accumulator. An offset
// needs the sum of the group's activations, which one more MMA with a weight of ones gives.
#pragma once

#include "codegen/device/weights/unpacked_tile.h"

namespace fpx {

template <class Spec, int kTiles, int kMTiles>
struct GroupAccumulator {
  using WeightFragment = typename UnpackedTile<Spec>::WeightFragment;
  static constexpr bool kHasOffsets = Spec::layout().zero_kind == ZeroKind::offset;
  static constexpr int kGroupSteps = Spec::layout().group_size / kStepK;
  // A slice that spans two groups is multiplied twice, each time with half of it zero.
  static constexpr int kParts = ceil_div(Mma::kSliceSteps, kGroupSteps);
  static constexpr int kPartSteps = Mma::kSliceSteps / kParts;
  static constexpr int kRowPairs = sizeof(WeightFragment) / 4 / Mma::kLaneRows;
  static constexpr int kAccSize = sizeof(Mma::Accumulator) / 4;

  Mma::Accumulator partial[kTiles + kHasOffsets][kMTiles];

  template <int kFirstStep, int kPart>
  FPX_INLINE static void multiply(const WeightFragment* pairs, const Mma::XFragment& x,
                                  Mma::Accumulator& acc) {
    WeightFragment part;
    FPX_UNROLL
    for (int i = 0; i < Mma::kLaneRows * kRowPairs; ++i) {
      const int row = i / kRowPairs;
      const int column = i % kRowPairs;
      const u32 pair = pairs ? (*pairs)[row][column] : PairDecoder<Spec>::kOnes;
      part[row][column] = column * kParts / kRowPairs == kPart ? pair : 0;
    }
    if constexpr (kFirstStep % kGroupSteps == 0) {
      FPX_UNROLL
      for (int i = 0; i < kAccSize; ++i) acc[i] = 0;
    }
    Mma::multiply<typename Spec::Input>(part, x, acc);
  }

  template <int kStep>
  FPX_INLINE void end_group(const UnpackedTile<Spec>& weights, int tile, int m_tile,
                            Mma::Accumulator& acc) const {
    FPX_UNROLL
    for (int i = 0; i < kAccSize; ++i) {
      const int row = Mma::lane_row(i);
      acc[i] += partial[tile][m_tile][i] * weights.params.template scale<kStep>(row);
      if constexpr (kHasOffsets) {
        acc[i] += partial[kTiles][m_tile][i] * weights.params.template zero<kStep>(row);
      }
      acc[i] = keep_here(acc[i]);
    }
  }

  // Multiplies one slice of each weight tile by one tile of tokens. At a group's end it adds to
  // `acc`.
  template <int kSlice, int kMTile>
  FPX_INLINE void add(const UnpackedTile<Spec> (&weights)[kTiles],
                      const WeightFragment (&pairs)[kTiles], const Mma::XFragment& x,
                      Mma::Accumulator (&acc)[kTiles][kMTiles]) {
    static_for<kParts>([&](auto part) {
      constexpr int kPart = decltype(part)::value;
      constexpr int kStep = kSlice * Mma::kSliceSteps + kPart * kPartSteps;
      FPX_UNROLL
      for (int tile = 0; tile < kTiles + kHasOffsets; ++tile) {
        multiply<kStep, kPart>(tile < kTiles ? pairs + tile : nullptr, x, partial[tile][kMTile]);
      }
      if constexpr ((kStep + kPartSteps) % kGroupSteps == 0) {
        FPX_UNROLL
        for (int tile = 0; tile < kTiles; ++tile) {
          end_group<kStep>(weights[tile], tile, kMTile, acc[tile][kMTile]);
        }
      }
    });
  }
};

}  // namespace fpx
