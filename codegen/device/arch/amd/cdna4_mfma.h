// What CDNA4's two matrix units share: the 16-bit MFMA, wider LDS, and direct loads of 16 bytes.
#pragma once

#include "codegen/device/arch/amd/mfma.h"

namespace fpx {

struct Cdna4Mfma : Mfma {
  static constexpr int kBankBytes = 256;
  static constexpr int kCopyBytes = 16;

  template <class T>
  FPX_INLINE static void multiply_values(const Words<4>& pairs, const Words<4>& x,
                                         Accumulator& acc) {
    if constexpr (kSame<T, Float16>) {
      acc = __builtin_amdgcn_mfma_f32_16x16x32_f16(as_vector<_Float16>(x),
                                                   as_vector<_Float16>(pairs), acc, 0, 0, 0);
    } else {
      acc = __builtin_amdgcn_mfma_f32_16x16x32_bf16(as_vector<__bf16>(x), as_vector<__bf16>(pairs),
                                                    acc, 0, 0, 0);
    }
  }

  template <int kOffset>
  FPX_INLINE static void start_copy(u8* to, const u8* from) {
    schedule_barrier();
    global_load_lds(GlobalAddress(from + kOffset), LdsAddress(to), 16, 0, 0);
  }

  // Each instruction swaps the first word of the upper lanes with the second of the lower ones.
  template <int kWords>
  FPX_INLINE static void transpose_quarters(u32 (&words)[kWords]) {
    FPX_UNROLL
    for (int i = 0; i < kWords; ++i) {
      if (i & 2) continue;
      const auto swapped = __builtin_amdgcn_permlane32_swap(words[i], words[i + 2], false, false);
      words[i] = swapped[0];
      words[i + 2] = swapped[1];
    }
    FPX_UNROLL
    for (int i = 0; i < kWords; i += 2) {
      const auto swapped = __builtin_amdgcn_permlane16_swap(words[i], words[i + 1], false, false);
      words[i] = swapped[0];
      words[i + 1] = swapped[1];
    }
  }
};

}  // namespace fpx
