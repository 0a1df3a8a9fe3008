// What the CDNA families share: MFMA 16x16x16 in wave64, with the activations as operand A.
//
// A lane's four k differ from those in the ISA manual. The result is the same, because weights and
// activations are permuted alike.
#pragma once

#include "codegen/device/arch/amd/amd.h"
#include "codegen/device/arch/mma.h"

namespace fpx {

using GlobalAddress = __attribute__((address_space(1))) const void*;
using LdsAddress = __attribute__((address_space(3))) void*;

// LLVM's own intrinsic. hipRTC 6.3 refuses clang's builtin for gfx90a, which has the instruction.
__attribute__((device)) void global_load_lds(GlobalAddress from, LdsAddress to, int bytes,
                                             int offset,
                                             int policy) __asm("llvm.amdgcn.global.load.lds");

// A struct's load has no alias information, and LLVM would make it wait for all direct loads.
FPX_INLINE Words<4> read_lds(const Words<4>* address) {
  const Vector<u32, 4> words = *reinterpret_cast<const Vector<u32, 4>*>(address);
  return __builtin_bit_cast(Words<4>, words);
}

struct Mfma : RowPerLane<4> {
  static constexpr int kCopyBytes = 4;
  static constexpr int kM = 16;
  static constexpr int kResults = 4;
  static constexpr int kLaneTokens = 4;
  static constexpr int kTokenLanes = 16;

  using Accumulator = Vector<float, kResults>;
  using XFragment = Words<4>;

  FPX_INLINE static int result_token(int lane, int i) { return lane / 16 * 4 + i; }
  FPX_INLINE static int acc_token(int lane, int i) { return result_token(lane, i); }

  // The first lane names it for the wave.
  FPX_INLINE static u32 copy_destination(u32 place) { return wave_uniform(place); }

  // global_load_lds adds its offset to both addresses.
  template <int kOffset>
  FPX_INLINE static void start_copy(u8* to, const u8* from) {
    schedule_barrier();
    global_load_lds(GlobalAddress(from), LdsAddress(to - kOffset), 4, kOffset, 0);
  }

  FPX_INLINE static void wait_for_lds() { __builtin_amdgcn_s_waitcnt(0xC07F); }

  // LLVM 22 counts direct loads in lgkmcnt, and the hardware does not, so its waits for earlier LDS
  // reads end too soon (llvm-project 179305). This wait comes before any of those.
  FPX_INLINE static void commit_copies() {
    wait_for_lds();
    schedule_barrier();
  }

  // Loads complete in order. Other loads among the copies only make this wait for more.
  template <int kLeft, int kSize>
  FPX_INLINE static void wait_for_copies() {
    constexpr int kLoads = smaller(kLeft * kSize, 63);
    __builtin_amdgcn_s_waitcnt(kLoads % 16 | kLoads / 16 << 14 | 0xF70);
  }

  // A fence for the workgroup would wait for the copies, so this waits for LDS alone.
  FPX_INLINE static void sync_block_copying() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    wait_for_lds();
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
  }

  template <int kPriority>
  FPX_INLINE static void set_priority() {
    __builtin_amdgcn_s_setprio(kPriority);
  }

  template <class VectorAt>
  FPX_INLINE static XFragment load_x(VectorAt vector_at, int lane) {
    return read_lds(vector_at(lane % 16, plane(lane), 0));
  }

  template <class T>
  FPX_INLINE static void multiply(const u32 (&pairs)[1][4], const XFragment& x, Accumulator& acc) {
    FPX_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const Words<2> a{{x.word[i], x.word[i + 1]}};
      const Words<2> b{{pairs[0][i], pairs[0][i + 1]}};
      if constexpr (kSame<T, Float16>) {
        acc = __builtin_amdgcn_mfma_f32_16x16x16f16(as_vector<_Float16>(a), as_vector<_Float16>(b),
                                                    acc, 0, 0, 0);
      } else if constexpr (kSame<T, BFloat16>) {
        acc = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as_vector<short>(a), as_vector<short>(b),
                                                        acc, 0, 0, 0);
      } else if constexpr (kSame<T, Int8>) {
        acc = as_vector<float>(__builtin_amdgcn_mfma_i32_16x16x32_i8(__builtin_bit_cast(long, a),
                                                                     __builtin_bit_cast(long, b),
                                                                     as_vector<int>(acc), 0, 0, 0));
      } else {
        acc = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(__builtin_bit_cast(long, a),
                                                         __builtin_bit_cast(long, b), acc, 0, 0, 0);
      }
    }
  }
};

}  // namespace fpx
