// The rotation that both operands of an int8 product get. The host and the kernels share this file.
//
// int8 has one step for a whole token, so a few large values leave the others no precision. A
// Hadamard transform of each 16 values spreads them out. Floats have a step for each magnitude, and
// measurably lose by it.
#pragma once

#include "codegen/device/common/layout.h"

namespace fpx {

FPX_INLINE constexpr bool is_rotated(Element eight_bits) { return eight_bits.is_integer(); }

// With these signs, 16 equal values come out equal in magnitude, and not as one large value.
constexpr u32 kRotationSigns = 0x7888;

// Of one step. Each result is a signed mean, which cannot overflow. The dot product of two rotated
// steps is thus 1/16 of what it was, and the weight's scale makes up for that.
template <class Number>
FPX_INLINE void rotate(Number* values) {
  FPX_UNROLL
  for (int k = 0; k < kStepK; ++k) {
    values[k] *= ((kRotationSigns >> k & 1) != 0 ? Number{-1} : Number{1}) / kStepK;
  }
  FPX_UNROLL
  for (int distance = 1; distance < kStepK; distance *= 2) {
    FPX_UNROLL
    for (int k = 0; k < kStepK; ++k) {
      if ((k & distance) != 0) continue;
      const Number difference = values[k] - values[k + distance];
      values[k] += values[k + distance];
      values[k + distance] = difference;
    }
  }
}

// 16 must divide the count.
template <class Number>
FPX_INLINE void rotate_steps(Number* values, i64 count) {
  for (i64 k = 0; k < count; k += kStepK) rotate(values + k);
}

}  // namespace fpx
