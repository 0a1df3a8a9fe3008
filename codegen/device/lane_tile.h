// A lane's share of one tile of the weight, on its way from memory to a matrix operand.
#pragma once

#include "pair_decoder.h"
#include "unpack.h"

namespace fpx {

template <class Spec>
struct PackedTile {
  Chunks<Spec, Matrix::kLaneRows> quarters[Matrix::kLaneQuarters];
  BlockScales<Spec, Matrix::kLaneRows> block_scales;

  template <Reuse kReuse>
  FPX_INLINE void load(TileAddress tile, int lane) {
    FPX_UNROLL
    for (int i = 0; i < Matrix::kLaneQuarters; ++i) {
      quarters[i].template load<kReuse>(tile, Matrix::first_quarter(lane), Matrix::first_row(lane),
                                        i);
    }
    block_scales.template load<kReuse>(tile, Matrix::first_row(lane));
  }
};

// Each step has its own registers here, which are free once it is done.
template <class Spec>
struct UnpackedTile {
  using Decoder = PairDecoder<Spec>;
  using Pairs = u32[Matrix::kLaneRows][Matrix::kSliceSteps * 2 * Matrix::kLaneQuarters];

  u32 quads[kSteps][Matrix::kLaneRows][Matrix::kLaneQuarters];
  BlockScales<Spec, Matrix::kLaneRows> block_scales;

  FPX_INLINE void unpack(const PackedTile<Spec>& packed) {
    if constexpr (Decoder::kHasBlockScales) block_scales = packed.block_scales;
    static_for<kSteps>([&](auto step) {
      constexpr int kStep = decltype(step)::value;
      FPX_UNROLL
      for (int row = 0; row < Matrix::kLaneRows; ++row) {
        FPX_UNROLL
        for (int i = 0; i < Matrix::kLaneQuarters; ++i) {
          quads[kStep][row][i] = packed.quarters[i].template quad<kStep>(row);
        }
      }
    });
  }

  template <int kSlice>
  FPX_INLINE void decode(Pairs& pairs) const {
    static_for<Matrix::kSliceSteps>([&](auto index) {
      constexpr int kStep = kSlice * Matrix::kSliceSteps + decltype(index)::value;
      constexpr int kFirst = 2 * Matrix::kLaneQuarters * decltype(index)::value;
      FPX_UNROLL
      for (int row = 0; row < Matrix::kLaneRows; ++row) {
        u32 factor = 0;
        if constexpr (Decoder::kHasBlockScales) {
          factor = Decoder::template block_factor<kStep>(block_scales.word(row, kStep));
        }
        FPX_UNROLL
        for (int i = 0; i < Matrix::kLaneQuarters; ++i) {
          const u32 quad = quads[kStep][row][i];
          pairs[row][kFirst + i] = Decoder::template decode<0>(quad, factor);
          pairs[row][kFirst + Matrix::kLaneQuarters + i] =
              Decoder::template decode<1>(quad, factor);
        }
      }
    });
  }
};

}  // namespace fpx
