// CDNA4's matrix unit for fp8 activations: MFMA f8f6f4 16x16x128. It has twice the rate of the
// 16x16x32 instruction, which is no faster in fp8 than in 16 bits.
#pragma once

#include "codegen/device/arch/amd/cdna4_mfma.h"

namespace fpx {

struct Mma : Cdna4Mfma {
  static constexpr int kSliceSteps = 4;  // a whole tile of K, since a step is 32 bytes

  struct XFragment {
    Words<4> low, high;
  };

  template <class VectorAt>
  FPX_INLINE static XFragment load_x(VectorAt vector_at, int lane) {
    return {read_lds(vector_at(lane % 16, plane(lane), 0)),
            read_lds(vector_at(lane % 16, plane(lane), 1))};
  }

  template <class T>
  FPX_INLINE static void multiply(const u32 (&pairs)[1][8], const XFragment& x, Accumulator& acc) {
    if constexpr (sizeof(T) == 2) {
      const auto halves = __builtin_bit_cast(XFragment, pairs);
      multiply_values<T>(halves.low, x.low, acc);
      multiply_values<T>(halves.high, x.high, acc);
    } else {
      static_assert(kSame<T, E4m3>);
      // With one type on both sides and no scaling, the instruction's order of k does not matter.
      constexpr int kE4m3 = 0;
      constexpr int kOne = 127;  // as an E8M0
      acc = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
          as_vector<int>(x), as_vector<int>(pairs), acc, kE4m3, kE4m3, 0, kOne, 0, kOne);
    }
  }
};

}  // namespace fpx
