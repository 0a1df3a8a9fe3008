// The matrix unit of RDNA3 and RDNA3.5: WMMA 16x16x16 in wave32.
//
// Tokens are operand A and weights operand B, so a lane's accumulators all belong to the row that
// it decodes. The instruction wants both half-waves to hold the same operands.
// int8 is no faster than 16 bits, but it halves the bytes of activations that are staged and read.
#pragma once

#include "codegen/device/arch/amd/amd.h"
#include "codegen/device/arch/mma.h"

namespace fpx {

struct Mma : RowPerLane<1> {
  static constexpr int kM = 16;
  static constexpr int kResults = 8;

  using Accumulator = Vector<float, kResults>;
  struct XFragment {
    Words<4> low, high;
  };

  FPX_INLINE static int result_token(int lane, int i) { return 2 * i + lane / 16; }
  FPX_INLINE static int acc_token(int lane, int i) { return result_token(lane, i); }

  template <class VectorAt>
  FPX_INLINE static XFragment load_x(VectorAt vector_at, int lane) {
    return {*vector_at(lane % 16, 0, 0), *vector_at(lane % 16, 0, 1)};
  }

  template <class T>
  FPX_INLINE static void multiply(const u32 (&pairs)[1][8], const XFragment& x, Accumulator& acc) {
    if constexpr (kSame<T, Float16>) {
      acc = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_vector<_Float16>(x),
                                                       as_vector<_Float16>(pairs), acc);
    } else if constexpr (kSame<T, BFloat16>) {
      acc = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as_vector<short>(x),
                                                        as_vector<short>(pairs), acc);
    } else {
      static_assert(kSame<T, Int8>);
      FPX_UNROLL
      for (int half = 0; half < 2; ++half) {
        const u32* const words = pairs[0] + 4 * half;
        const Words<4> weights{{words[0], words[1], words[2], words[3]}};
        acc = as_vector<float>(__builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(
            true, as_vector<int>(half == 0 ? x.low : x.high), true, as_vector<int>(weights),
            as_vector<int>(acc), false));
      }
    }
  }
};

}  // namespace fpx
