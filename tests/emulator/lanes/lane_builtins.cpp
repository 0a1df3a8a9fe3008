// The builtins that compute within one lane.
#include <cmath>

#include "builtins.h"
#include "inputs.h"

using namespace lanes;

namespace {

// OCP's E5M2 is the high byte of a float16.
float bf8_value(unsigned byte) { return std::bit_cast<_Float16>(std::uint16_t(byte << 8)); }

template <class T>
Vector<T, 2> convert_pair(float (*value_of)(unsigned), unsigned word, float scale, bool high) {
  require(kScaledConversions, "the cvt_scalef32 builtins");
  // Only the scale's exponent counts: it is read as an E8M0.
  const int exponent = static_cast<int>(std::bit_cast<unsigned>(scale) >> 23 & 0xFF) - 127;
  const auto convert = [&](int byte) {
    const float value = value_of(word >> (16 * high + 8 * byte) & 0xFF);
    return static_cast<T>(exponent == 128 ? NAN : std::ldexp(value, exponent));
  };
  return Vector<T, 2>{convert(0), convert(1)};
}

unsigned select_byte(std::uint64_t bytes, unsigned selector) {
  if (selector < 8) return bytes >> (8 * selector) & 0xFF;
  if (selector < 12) return (bytes >> (16 * (selector - 8) + 15) & 1) * 0xFF;
  return selector == 12 ? 0 : 0xFF;
}

// To nearest, with ties to the even code. What rounds to more than the largest code is NaN.
unsigned fp8_code(float value) {
  const bool is_fnuz = (machine->processor.features & kFnuz) != 0;
  const float size = std::abs(value) * (is_fnuz ? 2 : 1);
  const int exponent = std::ilogb(std::fmin(std::fmax(size, 0x1p-6F), 1024.0F));
  const float code = std::nearbyint(std::ldexp(size, 3 - exponent)) + 8.0F * (exponent + 6);
  if (!(code <= (is_fnuz ? 0x7F : 0x7E))) return is_fnuz ? 0x80 : 0x7F;
  const bool is_negative = std::signbit(value) && !(is_fnuz && code == 0);
  return static_cast<unsigned>(code) | (is_negative ? 0x80 : 0);
}

// The transcendental unit has no subnormals.
float flushed(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : value;
}

}  // namespace

// Clang calls this to round to __bf16, and libgcc lacks it before version 13.
extern "C" __bf16 __truncsfbf2(float value) {
  const unsigned bits = std::bit_cast<unsigned>(value);
  const unsigned rounded = std::isnan(value) ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1);
  return std::bit_cast<__bf16>(static_cast<std::uint16_t>(rounded >> 16));
}

unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
  unsigned result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    result |= select_byte(std::uint64_t{high} << 32 | low, selectors >> shift & 0xFF) << shift;
  }
  return result;
}

float __builtin_amdgcn_exp2f(float value) { return flushed(std::exp2(value)); }
float __builtin_amdgcn_rcpf(float value) { return flushed(1 / flushed(value)); }
float __builtin_amdgcn_rsqf(float value) { return flushed(1 / std::sqrt(flushed(value))); }

float __builtin_amdgcn_fmed3f(float a, float b, float c) {
  if (std::isnan(a) || std::isnan(b) || std::isnan(c)) return std::fmin(std::fmin(a, b), c);
  return std::max(std::min(a, b), std::min(std::max(a, b), c));
}

int __builtin_amdgcn_cvt_pk_fp8_f32(float first, float second, int old, bool high) {
  require(kFp8Conversions, __func__);
  const unsigned pair = fp8_code(first) | fp8_code(second) << 8;
  return high ? (old & 0xFFFF) | pair << 16 : (old & ~0xFFFF) | pair;
}

float __builtin_amdgcn_fdot2(Halves2 a, Halves2 b, float c, bool clamp) {
  require(kDot2, __func__);
  if (clamp) fault("the emulator has no clamped dot product");
  ++running->products;
  const auto element = [](Halves2 pair, int i) -> double {
    return input_value(Type::float16, std::bit_cast<unsigned>(pair) >> (16 * i));
  };
  return static_cast<float>(element(a, 0) * element(b, 0) + element(a, 1) * element(b, 1) + c);
}

int __builtin_amdgcn_sdot4(int a, int b, int c, bool clamp) {
  require(kDot2, __func__);
  if (clamp) fault("the emulator has no clamped dot product");
  ++running->products;
  for (int shift = 0; shift < 32; shift += 8) {
    c += static_cast<std::int8_t>(a >> shift) * static_cast<std::int8_t>(b >> shift);
  }
  return c;
}

Halves2 __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(unsigned word, float scale, bool high) {
  return convert_pair<_Float16>(fp8_value, word, scale, high);
}

Halves2 __builtin_amdgcn_cvt_scalef32_pk_f16_bf8(unsigned word, float scale, bool high) {
  return convert_pair<_Float16>(bf8_value, word, scale, high);
}

BFloats2 __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(unsigned word, float scale, bool high) {
  return convert_pair<__bf16>(fp8_value, word, scale, high);
}

BFloats2 __builtin_amdgcn_cvt_scalef32_pk_bf16_bf8(unsigned word, float scale, bool high) {
  return convert_pair<__bf16>(bf8_value, word, scale, high);
}
