// Rounds one token's values to 8-bit activations. The host and the kernels share this file.
#pragma once

#include "codegen/device/common/element.h"

namespace fpx {

// Among each 16 such activations, k and k + 8 are neighbours.
FPX_INLINE constexpr i64 place_of_byte(i64 k) { return k / 16 * 16 + k % 8 * 2 + k / 8 % 2; }

// As integers, these order magnitudes with NaN on top.
FPX_INLINE u32 magnitude_bits(float value) { return as_bits(value) & 0x7FFFFFFFU; }

// The largest magnitude becomes the largest code. A token of zeros must have a finite reciprocal.
FPX_INLINE float token_scale(Element element, u32 peak_bits) {
  return larger(as_float(peak_bits) * (1 / largest_value(element)), power_of_two(-126));
}

// Four values to the bytes of a word, where no instruction does it.
FPX_INLINE u32 encode_each(Element element, const float (&values)[4]) {
  u32 quad = 0;
  FPX_UNROLL
  for (int byte = 0; byte < 4; ++byte) quad |= encode_value(element, values[byte]) << 8 * byte;
  return quad;
}

}  // namespace fpx
