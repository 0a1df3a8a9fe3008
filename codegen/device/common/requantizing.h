// How a weight is rounded again, to the type of 8-bit activations with one scale a row. The host
// and the kernel share this file.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/common/rotation.h"
#include "codegen/device/common/rounding.h"

namespace fpx {

struct WeightToRequantize {
  const u8* codes;
  const float* scales;
  u8* out_codes;  // 16-byte aligned
  float* out_scales;
  i64 size_n;
};

// The grid's y counts the weights.
struct RequantizeArguments {
  WeightToRequantize weights[kMaxSegments];
};

// Only the power of two in a row's scale is multiplied into its weights. They then have their true
// size, and no bits beyond those of their codes and block scales.
struct SplitScale {
  float power;
  float rest;

  FPX_INLINE static SplitScale of(float row_scale) {
    const int exponent = static_cast<int>(magnitude_bits(row_scale) >> 23) - 127;
    const int normal = larger(smaller(exponent, 126), -126);
    return {power_of_two(normal), row_scale * power_of_two(-normal)};
  }
};

// A row's weights, with the `power` of their scale, are multiplied by `inverse` and then rounded.
struct RowRounding {
  float inverse;
  float scale;  // of the new codes. It is not finite if any weight of the row is not

  // A float's scale changes by a power of two, so every weight that it can hold stays exact.
  FPX_INLINE static RowRounding of(Element element, SplitScale old, u32 peak_bits) {
    if (is_rotated(element)) {
      const float step = token_scale(element, peak_bits);
      return {1 / step, step * kStepK * old.rest};
    }
    const int excess = static_cast<int>(peak_bits - as_bits(largest_value(element)));
    const int exponent = larger((excess + (1 << 23) - 1) >> 23, -126);
    return {power_of_two(-exponent), (power_of_two(exponent) + as_float(peak_bits) * 0) * old.rest};
  }
};

}  // namespace fpx
