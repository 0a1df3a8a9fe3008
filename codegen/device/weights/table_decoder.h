// Looks codes up in a table that lies in registers, a byte of each value at a time.
#pragma once

#include "codegen/device/common/layout.h"

namespace fpx {

template <class Spec>
struct PairTable;  // in pair_table.h, where Spec::kHasPairTable

// The nearest float with these fields, for a value that is 0 or normal in it. NVRTC has no
// constexpr bit_cast.
FPX_INLINE constexpr u32 constant_bits(double value, int width, int mantissa_bits, int bias) {
  if (value == 0) return 0;
  const u32 sign = value < 0 ? 1U << (width - 1) : 0;
  double mantissa = value < 0 ? -value : value;
  int exponent = bias;
  for (; mantissa >= 2; mantissa /= 2) ++exponent;
  for (; mantissa < 1; mantissa *= 2) --exponent;
  const u32 halves = static_cast<u32>((mantissa - 1) * (2U << mantissa_bits));
  return sign | ((static_cast<u32>(exponent) << mantissa_bits) + (halves + 1) / 2);
}

// Byte `byte` of each of the table's values as a T.
template <class T>
FPX_INLINE constexpr Words<4> table_plane(Table table, int byte) {
  Words<4> plane{};
  for (int code = 0; code < kTableSize; ++code) {
    const double value = values_of(table).of[code];
    u32 bits = constant_bits(value, 32, 23, 127);
    if constexpr (!kSame<T, float>) bits = constant_bits(value, 16, T::kMantissaBits, T::kBias);
    plane.word[code / 4] |= (bits >> 8 * byte & 0xFF) << code % 4 * 8;
  }
  return plane;
}

// Half 0 of a quad is its bytes 0 and 2, whose codes start at kLowBit. Of float32 values, kPart
// picks the low or the high 16 bits.
template <class T, Table kTable, int kHalf, int kLowBit = 0, int kPart = 0>
FPX_INLINE u32 table_pair(u32 quad) {
  constexpr Words<4> kLow = table_plane<T>(kTable, 2 * kPart);
  constexpr Words<4> kHigh = table_plane<T>(kTable, 2 * kPart + 1);
  return look_up_pair<kHalf, kLowBit>(kLow, kHigh, quad);
}

template <Table kTable, int kByte>
FPX_INLINE float table_float(u32 quad) {
  return as_float(alternate_halves(table_pair<float, kTable, kByte % 2, 0, 0>(quad),
                                   table_pair<float, kTable, kByte % 2, 0, 1>(quad), kByte / 2));
}

}  // namespace fpx
