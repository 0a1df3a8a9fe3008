// A lane's part of one weight tile, unpacked to quads and ready to be decoded into MMA fragments.
//
// It is made from a PackedTile<Spec>. own_tile.h and foreign_tile.h each define one, with:
//
//   load<kReuse>(coord, lane)  issues the global loads, and does not wait for them
//   prefetch(coord)            prefetches the tile to L2
//   shuffled()                 the tile with each lane holding its own codes. All lanes call it
//   quad<kStep>(row, quarter)  four codes, of the lane's own rows and quarters
//   params                     the groups' scale<kStep>(row), and zero<kStep>(row) or as an integer
//                              zero_point<kStep>(row). NVFP4's factor<kStep>(row, quarter) is its
//                              scale as a pair
//   row_scale(weight, row)
//   weight_row(row)            the tile's row that the MMA sees as this row
//   kRunK                      0 for our order of k, or else how many adjacent k a quarter has
//   kSharesBytes               whether quad s + 4 is the high nibbles of quad s
#pragma once

#include "codegen/device/weights/byte_decoder.h"
#include "codegen/device/weights/pair_decoder.h"

namespace fpx {

// With 8-bit activations the main loops take two steps for one, as both fill 32 bytes of each
// token. A word then holds four decoded weights in place of a pair.
template <class Spec>
constexpr int kQuadsPerStep = 2 / sizeof(typename Spec::Input);

template <class Spec>
FPX_INLINE constexpr int decoded_exponent() {
  if constexpr (kIsByte<typename Spec::Input>) {
    return ByteDecoder<Spec>::kExponent;
  } else {
    return PairDecoder<Spec>::kExponent;
  }
}

// Each step's quads have their own registers, so that they are freed as the steps finish.
template <class Spec>
struct UnpackedTile {
  using Decoder = PairDecoder<Spec>;
  using WeightFragment = u32[Mma::kLaneRows][Mma::kSliceSteps * 2 * Mma::kLaneQuarters];

  u32 quads[kSteps][Mma::kLaneRows][Mma::kLaneQuarters];
  decltype(PackedTile<Spec>::params) params;

  FPX_INLINE void unpack(const PackedTile<Spec>& loaded) { unpack_shuffled(loaded.shuffled()); }

  FPX_INLINE void unpack_shuffled(const PackedTile<Spec>& packed) {
    if constexpr (Spec::layout().has_groups()) params = packed.params;
    static_for<kSteps>([&](auto step) {
      constexpr int kStep = decltype(step)::value;
      FPX_UNROLL
      for (int row = 0; row < Mma::kLaneRows; ++row) {
        FPX_UNROLL
        for (int i = 0; i < Mma::kLaneQuarters; ++i) {
          quads[kStep][row][i] = packed.template quad<kStep>(row, i);
        }
      }
    });
  }

  template <int kStep>
  FPX_INLINE int zero_point(int row) const {
    if constexpr (Spec::layout().zero_kind == ZeroKind::zero_point) {
      return params.template zero_point<kStep>(row);
    } else {
      return 0;
    }
  }

  template <int kStep, int kHalf, bool kSwapsX>
  FPX_INLINE u32 decode_half(int row, int quarter) const {
    if constexpr (kIsByte<typename Spec::Input>) {
      return ByteDecoder<Spec>::decode(quads[2 * kStep + kHalf][row][quarter]);
    } else if constexpr (Spec::layout().element.is_table()) {
      return Decoder::template look_up<kHalf, kStep / 4 * 4>(quads[kStep % 4][row][quarter]);
    } else if constexpr (Decoder::kWidensBytes) {
      return Decoder::template widen<kStep, kHalf, kSwapsX>(quads[kStep][row][quarter]);
    } else if constexpr (Decoder::kScalesWeights) {
      return Decoder::template decode<kHalf>(quads[kStep][row][quarter],
                                             params.template factor<kStep>(row, quarter));
    } else {
      // Float16's mantissa can take a high nibble in place, which saves a shift.
      constexpr bool kIsHigh =
          kStep >= 4 && PackedTile<Spec>::kSharesBytes && !Decoder::kWorksInBFloat16;
      constexpr int kLowBit = kIsHigh ? 4 : 0;
      return Decoder::template decode<kHalf, kLowBit>(
          quads[kStep - kLowBit][row][quarter],
          Decoder::template integer_addend<kLowBit>(zero_point<kStep>(row)));
    }
  }

  template <int kSlice, bool kSwapsX = false>
  FPX_INLINE void decode(WeightFragment& pairs) const {
    static_for<Mma::kSliceSteps>([&](auto index) {
      constexpr int kStep = kSlice * Mma::kSliceSteps + decltype(index)::value;
      constexpr int kFirst = 2 * Mma::kLaneQuarters * decltype(index)::value;
      FPX_UNROLL
      for (int row = 0; row < Mma::kLaneRows; ++row) {
        FPX_UNROLL
        for (int i = 0; i < Mma::kLaneQuarters; ++i) {
          pairs[row][kFirst + i] = decode_half<kStep, 0, kSwapsX>(row, i);
          pairs[row][kFirst + Mma::kLaneQuarters + i] = decode_half<kStep, 1, kSwapsX>(row, i);
        }
      }
    });
  }
};

}  // namespace fpx
