// The scales and zeros that turn a code's value into a weight. The host and the kernels share them.
#pragma once

#include "codegen/device/common/dtypes.h"
#include "codegen/device/common/element.h"

namespace fpx {

// The dtype of a scale or a zero. A two-level scale is a small integer times a float16, and
// nested_scales.h describes a nested one.
enum class ScaleType : u8 {
  none,
  e4m3,
  e8m0,
  int4,
  int8,
  float16,
  bfloat16,
  float32,
  two_level,
  nested
};

// A group's zero is subtracted before its scale (a zero point), or added after it (an offset).
enum class ZeroKind : u8 { none, zero_point, offset };

// Outside a tile, an int4 has a byte to itself.
FPX_INLINE constexpr int bytes_of(ScaleType type) {
  if (type == ScaleType::none || type >= ScaleType::two_level) return 0;
  if (type == ScaleType::float32) return 4;
  return type == ScaleType::float16 || type == ScaleType::bfloat16 ? 2 : 1;
}

FPX_INLINE constexpr int bits_in_tile(ScaleType type) {
  return type == ScaleType::int4 ? 4 : 8 * bytes_of(type);
}

#ifndef FPX_KERNEL  // A GPU's own header has one.
FPX_INLINE float to_float(Float16 value) {
  return decode_code({5, 10, Encoding::ieee}, value.bits);
}
#endif

// The scale is in the low bits, and the bits above it are ignored.
FPX_INLINE float value_of(ScaleType type, u32 bits) {
  if (type == ScaleType::e4m3) return decode_code(e4m3(), bits & 0xFF);
  if (type == ScaleType::int4) return decode_code({0, 3, Encoding::integer}, bits & 0xF);
  if (type == ScaleType::int8) return decode_code({0, 7, Encoding::integer}, bits & 0xFF);
  if (type == ScaleType::float16) return to_float(Float16{static_cast<u16>(bits)});
  if (type == ScaleType::bfloat16) return as_float(bits << 16);
  if (type == ScaleType::float32) return as_float(bits);
  // Byte 0 is a subnormal, and byte 255 gives the infinity that makes this NaN.
  const float power = larger_float(as_float((bits & 0xFF) << 23), as_float(1U << 22));
  return power * 0 + power;
}

FPX_INLINE u32 load_scale(ScaleType type, const void* scales, i64 index) {
  if (bytes_of(type) == 4) return static_cast<const u32*>(scales)[index];
  if (bytes_of(type) == 2) return static_cast<const u16*>(scales)[index];
  return static_cast<const u8*>(scales)[index];
}

struct Scaling {
  ZeroKind kind;
  float row_scale;
  float block_scale = 1;
  float zero = 0;

  FPX_INLINE float weight(float value) const {
    if (kind == ZeroKind::offset) return (value * block_scale + zero) * row_scale;
    return (kind == ZeroKind::zero_point ? value - zero : value) * (block_scale * row_scale);
  }
};

}  // namespace fpx
