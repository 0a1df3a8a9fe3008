// The matrix unit of CDNA4: MFMA 16x16x32, and conversions from OCP's 8-bit floats.
//
// Its conversions from FP6 want 32 codes end to end, which the layout does not have.
#pragma once

#include "codegen/device/arch/amd/cdna4_mfma.h"

namespace fpx {

struct Mma : Cdna4Mfma {
  static constexpr bool kWidensE4m3 = true;
  static constexpr bool kWidensE5m2 = true;

  template <class T, int kMantissaBits, int kHalf>
  FPX_INLINE static u32 widen_bytes(u32 bytes) {
    constexpr bool kHigh = kHalf == 1;
    if constexpr (kSame<T, Float16>) {
      static_assert(kMantissaBits == 3, "an E5M2 byte is half of a float16 already");
      return __builtin_bit_cast(u32, __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(bytes, 1, kHigh));
    } else if constexpr (kMantissaBits == 3) {
      return __builtin_bit_cast(u32, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(bytes, 1, kHigh));
    } else {
      return __builtin_bit_cast(u32, __builtin_amdgcn_cvt_scalef32_pk_bf16_bf8(bytes, 1, kHigh));
    }
  }

  template <class T>
  FPX_INLINE static void multiply(const u32 (&pairs)[1][4], const XFragment& x, Accumulator& acc) {
    if constexpr (sizeof(T) == 2) {
      multiply_values<T>(__builtin_bit_cast(Words<4>, pairs), x, acc);
    } else {
      static_assert(kSame<T, Int8>, "fp8 has its own unit, in cdna4_fp8.h");
      acc = as_vector<float>(__builtin_amdgcn_mfma_i32_16x16x64_i8(
          as_vector<int>(x), as_vector<int>(pairs), as_vector<int>(acc), 0, 0, 0));
    }
  }
};

}  // namespace fpx
