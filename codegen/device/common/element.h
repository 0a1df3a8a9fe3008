// One low-bit number: its code and its value. Shared by the host and the kernels.
#pragma once

#include "codegen/device/common/tables.h"

namespace fpx {

enum class Encoding : u8 {
  finite,
  top_is_nan,     // the largest magnitude
  ieee,           // the largest exponent is inf and NaN
  unsigned_zero,  // "fnuz": -0 is NaN, and the bias is one more
  integer,        // two's complement, with no exponent bits
  natural,        // an unsigned integer
  table,          // an index
};

// A code is sign, exponent and mantissa, right-aligned. A float has subnormals.
struct Element {
  int exponent_bits;
  int mantissa_bits;
  Encoding encoding = Encoding::finite;
  Table table = Table::none;

  FPX_INLINE constexpr bool is_integer() const {
    return encoding == Encoding::integer || encoding == Encoding::natural;
  }
  FPX_INLINE constexpr bool is_table() const { return encoding == Encoding::table; }
  FPX_INLINE constexpr bool is_float() const { return !is_integer() && !is_table(); }
  FPX_INLINE constexpr bool has_nan() const { return encoding != Encoding::finite && is_float(); }
  FPX_INLINE constexpr int magnitude_bits() const { return exponent_bits + mantissa_bits; }
  FPX_INLINE constexpr int bits() const { return 1 + magnitude_bits(); }
  FPX_INLINE constexpr int bias() const {
    return (1 << exponent_bits >> 1) - (encoding == Encoding::unsigned_zero ? 0 : 1);
  }
  FPX_INLINE constexpr u32 sign_bit() const { return 1U << magnitude_bits(); }
  FPX_INLINE constexpr u32 magnitude_mask() const { return sign_bit() - 1; }

  // What an integer's value is raised by, for the lowest to be 0.
  FPX_INLINE constexpr u32 integer_bias() const {
    return encoding == Encoding::integer ? sign_bit() : 0;
  }

  FPX_INLINE constexpr u32 largest_code() const {
    if (encoding == Encoding::natural) return 2 * sign_bit() - 1;
    if (encoding == Encoding::ieee) return magnitude_mask() - (1U << mantissa_bits);
    return magnitude_mask() - (encoding == Encoding::top_is_nan ? 1 : 0);
  }

  FPX_INLINE constexpr bool is_finite(u32 code) const {
    if (!is_float()) return true;
    if (encoding == Encoding::unsigned_zero) return code != sign_bit();
    return (code & magnitude_mask()) <= largest_code();
  }
};

FPX_INLINE constexpr Element e4m3() { return {4, 3, Encoding::top_is_nan}; }

constexpr u32 kInfinityBits = 0x7F800000U;
constexpr u32 kNanBits = 0x7FC00000U;
// The magic number 1.5 * 2^23. Adding an integer to its bits adds the same to its value, which
// converts between int and float with no conversion instruction.
constexpr u32 kMagicBits = 0x4B400000U;

// `value` is what the code would mean in an encoding that is all finite.
FPX_INLINE float with_specials(Element element, u32 code, float value) {
  const bool is_infinite = element.encoding == Encoding::ieee &&
                           (code & element.magnitude_mask()) == element.largest_code() + 1;
  const u32 special = is_infinite ? kInfinityBits : kNanBits;
  return element.is_finite(code) ? value : as_float(special | (as_bits(value) & 0x80000000U));
}

FPX_INLINE float decode_code(Element element, u32 code) {
  if (element.is_table()) return table_value(element.table, code);
  if (element.is_integer()) {
    return as_float(kMagicBits + (code ^ element.integer_bias())) -
           as_float(kMagicBits + element.integer_bias());
  }
  const u32 magnitude = code & element.magnitude_mask();
  const float normal = as_float((magnitude << (23 - element.mantissa_bits)) +
                                (static_cast<u32>(127 - element.bias()) << 23));
  // Takes the implicit one back off a subnormal code, with no float32 subnormal on the way.
  const float value = smaller(normal, 2 * normal - power_of_two(1 - element.bias()));
  return with_specials(element, code,
                       as_float(as_bits(value) | (code >> element.magnitude_bits() << 31)));
}

FPX_INLINE float largest_value(Element element) {
  if (element.is_table()) return highest_value(element.table);
  return decode_code(element, element.largest_code());
}

FPX_INLINE float lowest_value(Element element) {
  if (element.is_table()) return -highest_value(element.table, -1);
  return element.is_integer() ? decode_code(element, element.integer_bias())
                              : -largest_value(element);
}

FPX_INLINE u32 encode_integer(Element element, float value) {
  const float inside = larger(smaller(value, largest_value(element)), lowest_value(element));
  return as_bits(inside + as_float(kMagicBits)) & (2 * element.sign_bit() - 1);
}

FPX_INLINE u32 encode_magnitude(Element element, u32 unsigned_bits) {
  const u32 magnitude = smaller(unsigned_bits, as_bits(largest_value(element)));
  const int dropped = 23 - element.mantissa_bits;

  // Floats near this one are a subnormal step apart, so the addition does the rounding.
  const float rounder = power_of_two(dropped + 1 - element.bias());
  const u32 subnormal = as_bits(as_float(magnitude) + rounder) - as_bits(rounder);

  const u32 rebiased = magnitude - (static_cast<u32>(127 - element.bias()) << 23);
  const u32 normal = (rebiased + (1U << (dropped - 1)) - 1 + (rebiased >> dropped & 1)) >> dropped;

  return magnitude >= as_bits(power_of_two(1 - element.bias())) ? normal : subnormal;
}

// Rounds to nearest, ties to the even code. Overflow saturates, and so does a NaN that has no code.
FPX_INLINE u32 encode_value(Element element, float value) {
  if (element.is_table()) return nearest_code(element.table, value);
  if (element.is_integer()) return encode_integer(element, value);
  const u32 unsigned_bits = as_bits(value) & 0x7FFFFFFFU;
  const u32 sign = as_bits(value) >> 31 << element.magnitude_bits();
  const u32 magnitude = encode_magnitude(element, unsigned_bits);
  const bool is_nan = element.has_nan() && unsigned_bits > kInfinityBits;
  if (element.encoding == Encoding::unsigned_zero) {
    return is_nan ? element.sign_bit() : magnitude | (magnitude == 0 ? 0 : sign);
  }
  const u32 quiet = element.encoding == Encoding::ieee ? 1U << element.mantissa_bits >> 1 : 0;
  return (is_nan ? element.largest_code() + 1 + quiet : magnitude) | sign;
}

}  // namespace fpx
