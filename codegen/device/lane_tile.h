// A lane's share of one tile of the weight, on its way from memory to a matrix operand.
//
// It comes from a PackedTile<Spec>, of which own_tile.h and foreign_tile.h each have one:
//
//   load<kReuse>(place, lane)     asks for its bytes, and waits for none
//   prefetch(place)
//   quad<kStep>(row, quarter)     of the lane's own rows and quarters
//   terms                         factor<kStep>(row, quarter), scale<kStep>(row), shift<kStep>(row)
//   row_scale(weight, row)
//   weight_row(row)               which of the tile's 16 rows stands in for this one
//   kRunDepth                     0, or the adjacent k that a quarter has, in place of the layout's
#pragma once

#include "pair_decoder.h"

namespace fpx {

// Each step has its own registers here, which are free once it is done.
template <class Spec>
struct UnpackedTile {
  using Decoder = PairDecoder<Spec>;
  using Pairs = u32[Matrix::kLaneRows][Matrix::kSliceSteps * 2 * Matrix::kLaneQuarters];

  u32 quads[kSteps][Matrix::kLaneRows][Matrix::kLaneQuarters];
  decltype(PackedTile<Spec>::terms) terms;

  FPX_INLINE void unpack(const PackedTile<Spec>& packed) {
    if constexpr (Spec::layout().has_groups()) terms = packed.terms;
    static_for<kSteps>([&](auto step) {
      constexpr int kStep = decltype(step)::value;
      FPX_UNROLL
      for (int row = 0; row < Matrix::kLaneRows; ++row) {
        FPX_UNROLL
        for (int i = 0; i < Matrix::kLaneQuarters; ++i) {
          quads[kStep][row][i] = packed.template quad<kStep>(row, i);
        }
      }
    });
  }

  template <int kStep>
  FPX_INLINE u32 decoder_operand(int row, int quarter) const {
    if constexpr (Decoder::kScalesWeights) {
      return terms.template factor<kStep>(row, quarter);
    } else if constexpr (Spec::layout().shift == Shift::zero_point) {
      return Decoder::integer_addend(static_cast<int>(terms.template shift<kStep>(row)));
    } else {
      return Decoder::integer_addend(0);
    }
  }

  template <int kSlice>
  FPX_INLINE void decode(Pairs& pairs) const {
    static_for<Matrix::kSliceSteps>([&](auto index) {
      constexpr int kStep = kSlice * Matrix::kSliceSteps + decltype(index)::value;
      constexpr int kFirst = 2 * Matrix::kLaneQuarters * decltype(index)::value;
      FPX_UNROLL
      for (int row = 0; row < Matrix::kLaneRows; ++row) {
        FPX_UNROLL
        for (int i = 0; i < Matrix::kLaneQuarters; ++i) {
          const u32 operand = decoder_operand<kStep>(row, i);
          const u32 quad = quads[kStep][row][i];
          pairs[row][kFirst + i] = Decoder::template decode<0>(quad, operand);
          pairs[row][kFirst + Matrix::kLaneQuarters + i] =
              Decoder::template decode<1>(quad, operand);
        }
      }
    });
  }
};

}  // namespace fpx
