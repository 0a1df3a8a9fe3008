// The matrix unit of RDNA4: WMMA 16x16x16 in wave32, with tokens as operand A. Each half-wave
// holds half of K.
#pragma once

#include "codegen/device/arch/amd/amd.h"
#include "codegen/device/arch/mma.h"

namespace fpx {

struct Mma : RowPerLane<2> {
  static constexpr int kM = 16;
  static constexpr int kResults = 8;

  using Accumulator = Vector<float, kResults>;
  using XFragment = Words<4>;

  FPX_INLINE static int result_token(int lane, int i) { return lane / 16 * 8 + i; }
  FPX_INLINE static int acc_token(int lane, int i) { return result_token(lane, i); }

  template <class VectorAt>
  FPX_INLINE static XFragment load_x(VectorAt vector_at, int lane) {
    return *vector_at(lane % 16, plane(lane), 0);
  }

  template <class T>
  FPX_INLINE static void multiply(const u32 (&pairs)[1][4], const XFragment& x, Accumulator& acc) {
    if constexpr (kSame<T, Float16>) {
      acc = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(as_vector<_Float16>(x),
                                                             as_vector<_Float16>(pairs), acc);
    } else if constexpr (kSame<T, BFloat16>) {
      acc = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(as_vector<short>(x),
                                                              as_vector<short>(pairs), acc);
    } else {
      FPX_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const auto a = as_vector<int>(Words<2>{{x.word[i], x.word[i + 1]}});
        const auto b = as_vector<int>(Words<2>{{pairs[0][i], pairs[0][i + 1]}});
        if constexpr (kSame<T, Int8>) {
          acc = as_vector<float>(__builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(
              true, a, true, b, as_vector<int>(acc), false));
        } else {
          acc = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(a, b, acc);
        }
      }
    }
  }
};

}  // namespace fpx
