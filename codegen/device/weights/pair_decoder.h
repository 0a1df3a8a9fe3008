// Decodes quads of codes into the pairs of 16-bit floats that an MMA takes.
//
// A code's sign, exponent and mantissa are placed in their fields of the wider float. Where that is
// safe, the exponent bias is not corrected, so a decoded value is the code's value times
// 2^kExponent, subnormals included. Every step is exact, and the epilogue divides that power out.
// Only a table's values may have to be rounded.
#pragma once

#include "codegen/device/weights/table_decoder.h"

namespace fpx {

constexpr u32 kEachHalf = 0x10001U;

// Bytes kByte and kByte + 2 of a quad, each as its value times 2^(its bias - T's bias).
template <class T, int kExponentBits, int kMantissaBits, int kByte>
FPX_INLINE u32 place_pair(u32 quad) {
  constexpr Element kElement{kExponentBits, kMantissaBits};
  constexpr int kPosition = T::kMantissaBits - kMantissaBits;
  constexpr u32 kMask = (0x8000U | kElement.magnitude_mask() << kPosition) * kEachHalf;
  return spread_bytes<kByte, kPosition - magnitude_shift(kElement)>(quad) & kMask;
}

template <class T, int kExponent>
FPX_INLINE u32 times_power_of_two(u32 pair) {
  constexpr int kNow = smaller(kExponent, T::kBias);
  constexpr u32 kFactor = ((kNow + T::kBias) << T::kMantissaBits) * kEachHalf;
  if constexpr (kExponent == 0) {
    return pair;
  } else {
    return times_power_of_two<T, kExponent - kNow>(multiply_pairs<T>(pair, kFactor));
  }
}

// A placed pair of 8-bit floats, with each NaN code made a float16 NaN.
template <int kExponentBits, Encoding kEncoding>
FPX_INLINE u32 with_nans(u32 pair) {
  if constexpr (kEncoding == Encoding::top_is_nan) {
    // Only the largest magnitude carries into the top bit of the exponent.
    return pair | ((pair + 0x80 * kEachHalf) & 0x4000 * kEachHalf);
  } else if constexpr (kEncoding == Encoding::unsigned_zero) {
    if constexpr (kExponentBits == 5) {
      // Its top exponent is finite, so it is halved by its bits. The lowest two are linear.
      const u32 magnitudes = pair & 0x7FFF * kEachHalf;
      pair = (pair ^ magnitudes) |
             larger_shorts(subtract_shorts(magnitudes, 0x400 * kEachHalf), magnitudes >> 1);
    }
    // Only -0 wraps around, to 0x7FFF.
    return larger_shorts(pair, subtract_shorts(pair, kEachHalf));
  } else {
    return pair;
  }
}

template <class Spec>
struct PairDecoder {
  using Value = typename Spec::Value;
  static constexpr int kExponentBits = Spec::layout().element.exponent_bits;
  static constexpr int kMantissaBits = Spec::layout().element.mantissa_bits;
  static constexpr Encoding kEncoding = Spec::layout().element.encoding;
  static constexpr bool kIsInteger = Spec::layout().element.is_integer();
  static constexpr bool kIsFloat = Spec::layout().element.is_float();
  static constexpr bool kHasByteCodes = Spec::layout().element.bits() == 8;
  static constexpr bool kScalesWeights = Spec::layout().scales_weights();
  static_assert(kExponentBits <= 4 || kHasByteCodes, "a fifth would reach float16's inf and NaN");

  static constexpr bool kWantsBFloat16 = kSame<Value, BFloat16> && !Mma::kTakesOnlyFloat16Weights;
  // A byte's NaN, and an int8's bits, have a place only in float16.
  static constexpr bool kWorksInBFloat16 = kWantsBFloat16 && kMultipliesBFloat16 && !kHasByteCodes;
  using Working = typename Either<kWorksInBFloat16, BFloat16, Float16>::Type;
  static constexpr u32 kOnes = (kWantsBFloat16 ? 0x3F80U : 0x3C00U) * kEachHalf;

  static constexpr int kPlacedExponent =
      !kIsFloat || kExponentBits == 5 ? 0 : Spec::layout().element.bias() - Working::kBias;
  // The exponent that is added before the MMA. An NVFP4 block scale, which is under 2^9, is made as
  // large as possible, so that its product with the smallest code is exact. bfloat16 gets its true
  // bias, or its products with the activations would underflow float32.
  static constexpr int kRebias =
      kScalesWeights ? Working::kBias - 8 : (kWorksInBFloat16 ? -kPlacedExponent : 0);
  // An MMA that flushes subnormals needs the true bias, which makes every weight a normal number.
  static constexpr int kDenormalRebias =
      Mma::kFlushesSubnormals && !kWantsBFloat16 ? -(kPlacedExponent + kRebias) : 0;

  // Hardware may take a code's byte as an E5M2 or an E4M3, if they agree on what is finite.
  static constexpr int kByteMantissaBits = kMantissaBits + magnitude_shift(Spec::layout().element);
  static constexpr bool kFitsE4m3 = kEncoding == Encoding::top_is_nan ||
                                    (kByteMantissaBits == 3 && kExponentBits < 4 && kIsFloat);
  static constexpr bool kFitsE5m2 =
      kByteMantissaBits == 2 && (kEncoding == Encoding::finite || kEncoding == Encoding::ieee);
  // That saves shifts, except where the byte is the high half of a float16 already.
  static constexpr bool kWidensBytes =
      !kScalesWeights && !kWorksInBFloat16 &&
      (kFitsE4m3 ? Mma::kWidensE4m3 : kFitsE5m2 && Mma::kWidensE5m2 && kWantsBFloat16);

  // A decoded pair is its weights, short of their other scales, times two to this power.
  static constexpr int kExponent =
      kWidensBytes ? Spec::layout().element.bias() - (kByteMantissaBits == 3 ? 7 : 15)
                   : kPlacedExponent + kRebias + kDenormalRebias;

  // The magic number for int-to-float: the float whose mantissa bit `low_bit` has the value 1.
  FPX_INLINE static constexpr u32 magic_number(int low_bit) {
    return (Working::kBias + Working::kMantissaBits - low_bit) << Working::kMantissaBits;
  }

  // `decode`'s scale, for codes with an E4M3 block scale, which is byte kByte of the word.
  template <int kByte>
  FPX_INLINE static u32 block_factor(u32 scales) {
    if constexpr (Mma::kWidensE4m3 && !kWorksInBFloat16) {
      const u32 widened = Mma::template widen_bytes<Working, 3, kByte / 2>(scales);
      return repeat_half<kByte % 2>(times_power_of_two<Working, kRebias>(widened));
    } else {
      const u32 placed = place_pair<Working, 4, 3, kByte % 2>(scales);
      constexpr int kPlaced = e4m3().bias() - Working::kBias;
      return repeat_half<kByte / 2>(times_power_of_two<Working, kRebias - kPlaced>(placed));
    }
  }

  // `decode`'s addend, for integers: minus the magic number, the codes' bias and the zero point.
  template <int kLowBit>
  FPX_INLINE static u32 integer_addend(int zero_point) {
    const u32 zero = Spec::layout().element.integer_bias() + zero_point;
    return (0x8000U + magic_number(kLowBit) + (zero << kLowBit)) * kEachHalf;
  }

  template <int kHalf, int kLowBit>
  FPX_INLINE static u32 working_pair(u32 quad, u32 scale_or_addend) {
    if constexpr (kIsInteger) {
      constexpr u32 kMask = (byte_mask(Spec::layout().element) << kLowBit) * kEachHalf;
      return add_pairs<Working>(
          select_bits<kMask>(quad >> 8 * kHalf, magic_number(kLowBit) * kEachHalf),
          scale_or_addend);
    } else {
      u32 pair = with_nans<kExponentBits, kEncoding>(
          place_pair<Working, kExponentBits, kMantissaBits, kHalf>(quad));
      if constexpr (kScalesWeights) pair = multiply_pairs<Working>(pair, scale_or_addend);
      return times_power_of_two<Working, (kScalesWeights ? 0 : kRebias) + kDenormalRebias>(pair);
    }
  }

  // In place of `decode`, if kWidensBytes. Hardware widens adjacent bytes, so either a quad's
  // middle bytes change places, or the activations that they multiply do.
  template <int kStep, int kHalf, bool kSwapsX>
  FPX_INLINE static u32 widen(u32 quad) {
    quad &= byte_mask(Spec::layout().element) * kEachByte;
    if constexpr (!kSwapsX)
      quad = swap_middle_bytes < Spec::kIsBoundByDecoding && kStep % 2 == 0 > (quad);
    return Mma::template widen_bytes<Value, kByteMantissaBits, kHalf>(quad);
  }

  // In place of `decode`, for a table.
  template <int kHalf, int kLowBit>
  FPX_INLINE static u32 look_up(u32 quad) {
    using Weight = typename Either<kWantsBFloat16, BFloat16, Float16>::Type;
    if constexpr (Spec::kHasPairTable) {
      if constexpr (PairTable<Spec>::serves(kLowBit))
        return PairTable<Spec>::template look_up<kHalf, kLowBit>(quad);
    }
    return table_pair<Weight, Spec::layout().element.table, kHalf, kLowBit>(quad);
  }

  // Half 0 of a quad is its bytes 0 and 2, and half 1 is the others. Integers start at kLowBit.
  template <int kHalf, int kLowBit = 0>
  FPX_INLINE static u32 decode(u32 quad, u32 scale_or_addend) {
    if constexpr (kWantsBFloat16 && !kWorksInBFloat16) {
      return to_bfloat16_pair(Working{}, working_pair<kHalf, kLowBit>(quad, scale_or_addend));
    } else {
      return working_pair<kHalf, kLowBit>(quad, scale_or_addend);
    }
  }
};

}  // namespace fpx
