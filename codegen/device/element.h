// One low-bit float: its code and its value. Shared by the host and the kernels.
#pragma once

#include "prelude.h"

namespace fpx {

// A code is sign, exponent and mantissa, right-aligned. It has subnormals, and no inf or NaN.
struct Element {
  int exponent_bits;
  int mantissa_bits;

  FPX_INLINE constexpr int magnitude_bits() const { return exponent_bits + mantissa_bits; }
  FPX_INLINE constexpr int bits() const { return 1 + magnitude_bits(); }
  FPX_INLINE constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  FPX_INLINE constexpr u32 magnitude_mask() const { return (1U << magnitude_bits()) - 1; }
};

FPX_INLINE constexpr Element e4m3() { return {4, 3}; }

FPX_INLINE float decode_code(Element element, u32 code) {
  const u32 magnitude = code & element.magnitude_mask();
  const float normal = as_float((magnitude << (23 - element.mantissa_bits)) +
                                (static_cast<u32>(127 - element.bias()) << 23));
  // Takes the implicit one back off a subnormal code, with no float32 subnormal on the way.
  const float value = smaller(normal, 2 * normal - power_of_two(1 - element.bias()));
  return as_float(as_bits(value) | (code >> element.magnitude_bits() << 31));
}

FPX_INLINE float largest_value(Element element) {
  return decode_code(element, element.magnitude_mask());
}

// Rounds to nearest, ties to the even code. Overflow saturates.
FPX_INLINE u32 encode_value(Element element, float value) {
  const u32 magnitude = smaller(as_bits(value) & 0x7FFFFFFFU, as_bits(largest_value(element)));
  const int dropped = 23 - element.mantissa_bits;

  // Floats near this one are a subnormal step apart, so the addition does the rounding.
  const float rounder = power_of_two(dropped + 1 - element.bias());
  const u32 subnormal = as_bits(as_float(magnitude) + rounder) - as_bits(rounder);

  const u32 rebiased = magnitude - (static_cast<u32>(127 - element.bias()) << 23);
  const u32 normal = (rebiased + (1U << (dropped - 1)) - 1 + (rebiased >> dropped & 1)) >> dropped;

  const bool is_normal = magnitude >= as_bits(power_of_two(1 - element.bias()));
  return (is_normal ? normal : subnormal) | (as_bits(value) >> 31 << element.magnitude_bits());
}

}  // namespace fpx
