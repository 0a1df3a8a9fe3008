// What sm_80 and later share: mma.sync m16n8k16, with the weights as operand A.
//
// The instruction's rows g and g + 8 stand for the tile's rows 2g and 2g + 1, whose chunks are
// neighbours in memory and come in one 16-byte load.
#pragma once

#include "codegen/device/arch/mma.h"
#include "codegen/device/arch/nvidia/nvidia.h"

namespace fpx {

// One ldmatrix feeds two instructions: two steps of 8 tokens, or one step of 16.
template <int kMValue>
struct MmaSync : MmaDefaults {
  static constexpr int kM = kMValue;
  static constexpr int kPlanes = 1;  // ldmatrix deals the quarters out
  static constexpr int kLaneRows = 2;
  static constexpr int kLaneQuarters = 1;
  static constexpr int kSliceSteps = 16 / kM;
  static constexpr int kResults = kM / 2;
  static constexpr int kCopyBytes = 16;
  static constexpr int kLaneTokens = kM == 8 ? 2 : 0;
  static constexpr int kTokenLanes = 1;

  using Accumulator = float[kResults];
  using XFragment = Words<4>;

  FPX_INLINE static int first_row(int lane) { return lane / 4 * 2; }
  FPX_INLINE static int first_quarter(int lane) { return lane % 4; }
  FPX_INLINE static constexpr int lane_row(int i) { return i / 2 % 2; }
  FPX_INLINE static int result_row(int lane, int i) { return first_row(lane) + lane_row(i); }
  FPX_INLINE static int result_token(int lane, int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }
  FPX_INLINE static int acc_token(int lane, int i) { return result_token(lane, i); }
  FPX_INLINE static int fragment_token(int lane, int i) { return lane / 4 + 8 * i; }

  // Eight lanes then load one cache line, and not a part of each of four.
  FPX_INLINE static int coalesced_lane(int lane) { return lane % 8 * 4 + lane / 8; }
  FPX_INLINE static u32 shuffle_back(u32 word) {
    const u32 lane = thread_index() % kLanes;
    return __shfl_sync(~0U, word, lane % 4 * 8 + lane / 4);
  }

#if __CUDA_ARCH__ >= 890
  static constexpr bool kWidensE4m3 = true;

  template <class T, int, int kHalf>
  FPX_INLINE static u32 widen_bytes(u32 bytes) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(half_of<kHalf>(bytes)));
    return kSame<T, Float16> ? pair : to_bfloat16_pair(Float16{}, pair);
  }
#endif

  FPX_INLINE static u32 copy_destination(u32 place) { return place; }

  // A lane that is not `inside` writes zeros.
  template <int kOffset>
  FPX_INLINE static void start_copy(u8* to, const u8* from, bool inside = true) {
    const u32 address = __cvta_generic_to_shared(to);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address),
                 "l"(from + kOffset), "r"(inside ? 16 : 0)
                 : "memory");
  }

  FPX_INLINE static void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

  template <int kLeft, int>
  FPX_INLINE static void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
  }

  FPX_INLINE static void sync_block_copying() { sync_block(); }

  template <class VectorAt>
  FPX_INLINE static XFragment load_x(VectorAt vector_at, int lane) {
    constexpr int kVectors = 2 * kSliceSteps;
    const u32 address = __cvta_generic_to_shared(
        vector_at(lane / 8 / kVectors * 8 + lane % 8, 0, lane / 8 % kVectors));
    XFragment x;
    u32* const word = x.word;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "r"(address)
                 : "memory");
    return x;
  }

  template <class T>
  FPX_INLINE static void multiply(const u32 (&pairs)[2][2 * kSliceSteps], const XFragment& x,
                                  Accumulator& acc) {
#define FPX_MMA(instruction)                                                            \
  asm("mma.sync.aligned." instruction                                                   \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
      : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])                              \
      : "r"(pairs[0][k]), "r"(pairs[1][k]), "r"(pairs[0][k + 1]), "r"(pairs[1][k + 1]), \
        "r"(x.word[i]), "r"(x.word[i + 1]))
    FPX_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const int k = i % (2 * kSliceSteps);
      float* const own = acc + 2 * i % kResults;
      u32 to[] = {as_bits(own[0]), as_bits(own[1]), as_bits(own[2]), as_bits(own[3])};
      if constexpr (kSame<T, Float16>) {
        FPX_MMA("m16n8k16.row.col.f32.f16.f16.f32");
      } else if constexpr (kSame<T, BFloat16>) {
        FPX_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
      } else if constexpr (kSame<T, Int8>) {
        FPX_MMA("m16n8k32.row.col.s32.s8.s8.s32");
      } else {
        FPX_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
      }
      FPX_UNROLL
      for (int j = 0; j < 4; ++j) own[j] = as_float(to[j]);
    }
#undef FPX_MMA
  }
};

}  // namespace fpx
