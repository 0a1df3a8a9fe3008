// Turns quads of codes into the pairs of 16-bit floats that matrix instructions take.
//
// A code's bits, put in their places in a wider float, give its value times a power of two,
// subnormals included. Every step here is exact, and the epilogue undoes the power that is left.
#pragma once

#include "dtypes.h"
#include "layout.h"

namespace fpx {

// Bytes kByte and kByte + 2 of a quad, each as its value times 2^(its bias - T's bias).
template <class T, int kExponentBits, int kMantissaBits, int kByte>
FPX_INLINE u32 place_pair(u32 quad) {
  constexpr Element kElement{kExponentBits, kMantissaBits};
  constexpr int kPosition = T::kMantissaBits - kMantissaBits;
  constexpr u32 kMask = (0x8000U | kElement.magnitude_mask() << kPosition) * 0x10001U;
  return spread_bytes<kByte, kPosition - magnitude_shift(kElement)>(quad) & kMask;
}

template <class T, int kExponent>
FPX_INLINE u32 times_power_of_two(u32 pair) {
  constexpr int kNow = smaller(kExponent, T::kBias);
  constexpr u32 kFactor = ((kNow + T::kBias) << T::kMantissaBits) * 0x10001U;
  if constexpr (kExponent == 0) {
    return pair;
  } else {
    return times_power_of_two<T, kExponent - kNow>(multiply_pairs<T>(pair, kFactor));
  }
}

template <bool kNative>
struct WorkingType {
  using Type = BFloat16;
};
template <>
struct WorkingType<false> {
  using Type = Float16;
};

template <class Spec>
struct PairDecoder {
  using Value = typename Spec::Value;
  static constexpr bool kWantsBFloat16 =
      kSame<Value, BFloat16> && !Matrix::kTakesOnlyFloat16Weights;
  static constexpr bool kWorksInBFloat16 = kWantsBFloat16 && kMultipliesBFloat16;
  using Working = typename WorkingType<kWorksInBFloat16>::Type;

  static constexpr int kExponentBits = Spec::layout().element.exponent_bits;
  static constexpr int kMantissaBits = Spec::layout().element.mantissa_bits;
  static constexpr bool kHasBlockScales = Spec::layout().has_block_scales();
  static_assert(kExponentBits <= 4, "a fifth exponent bit would reach float16's inf and NaN");

  static constexpr int kPlacedExponent = Spec::layout().element.bias() - Working::kBias;
  // A block scale, which is under 2^9, goes as high as it can, so that its product with the
  // smallest code stays exact. Without one, bfloat16 needs raising all the same: it lies so low
  // that its products with activations would underflow float32.
  static constexpr int kRaise =
      kHasBlockScales ? Working::kBias - 8 : (kWorksInBFloat16 ? -kPlacedExponent : 0);
  // Where subnormal operands read as zero, the weights get their true exponent back.
  static constexpr int kLift =
      Matrix::kFlushesSubnormals && !kWantsBFloat16 ? -(kPlacedExponent + kRaise) : 0;

  // Hardware may take a code's byte as an E5M2 or an E4M3, if that can be neither inf nor NaN.
  static constexpr int kByteMantissaBits = kMantissaBits + magnitude_shift(Spec::layout().element);
  static constexpr bool kWidensBytes =
      Matrix::kWidensBytes && !kHasBlockScales &&
      (kByteMantissaBits == 3 ? kExponentBits < 4 : kByteMantissaBits == 2 && kWantsBFloat16);

  // A decoded pair is its weights, short of their row's scale, times two to this power.
  static constexpr int kExponent =
      kWidensBytes ? Spec::layout().element.bias() - (kByteMantissaBits == 3 ? 7 : 15)
                   : kPlacedExponent + kRaise + kLift;

  // The pair that multiplies the weights of a step, from the word with its block scale.
  template <int kStep>
  FPX_INLINE static u32 block_factor(u32 scales) {
    const u32 placed = place_pair<Working, 4, 3, kStep % 2>(scales);
    constexpr int kPlaced = e4m3().bias() - Working::kBias;
    return repeat_half<kStep % 4 / 2>(times_power_of_two<Working, kRaise - kPlaced>(placed));
  }

  // Half 0 of a quad is k + {0, 1}, and half 1 is k + {8, 9}.
  template <int kHalf>
  FPX_INLINE static u32 decode(u32 quad, u32 factor) {
    if constexpr (kWidensBytes) {
      constexpr u32 kUsed =
          code_to_byte(Spec::layout().element, (2U << (kExponentBits + kMantissaBits)) - 1);
      return Matrix::widen_bytes<Value, kByteMantissaBits, kHalf>(quad & kUsed * kEachByte);
    } else {
      u32 pair = place_pair<Working, kExponentBits, kMantissaBits, kHalf>(quad);
      if constexpr (kHasBlockScales) pair = multiply_pairs<Working>(pair, factor);
      pair = times_power_of_two<Working, (kHasBlockScales ? 0 : kRaise) + kLift>(pair);
      if constexpr (kWantsBFloat16 && !kWorksInBFloat16) pair = to_bfloat16_pair(Working{}, pair);
      return pair;
    }
  }
};

}  // namespace fpx
