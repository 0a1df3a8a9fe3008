// The asynchronous primitives of sm_90a. Shared memory is named by 32-bit addresses.
#pragma once

#include "codegen/device/arch/nvidia/cp_async.h"

namespace fpx {

// The TMA descriptor of x. One copy moves a box: kBoxBytes of each token, with the 128-byte
// swizzle.
struct alignas(64) TensorMap {
  u8 opaque[128];
};

constexpr int kBoxBytes = 128;
constexpr int kWarpgroupThreads = 128;

struct Barrier {
  u32 address;

  FPX_INLINE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  FPX_INLINE void arrive_if(bool condition) const {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
            address),
        "r"(u32{condition})
        : "memory");
  }

  FPX_INLINE void arrive_and_expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's cp.async copies are complete.
  FPX_INLINE void arrive_after_cp_async() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Waits for the phase with that parity to complete. Before the first, phase 1 counts as complete.
  FPX_INLINE void wait(u32 phase) const {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra "
        "again;}" ::"r"(address),
        "r"(phase)
        : "memory");
  }
};

// Lets TMA and wgmma see what this thread wrote to shared memory.
FPX_INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

FPX_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// What lies outside x arrives as zeros.
FPX_INLINE void tma_load(u32 to, const TensorMap& map, int byte, int token, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, "
      "%3}], [%4];" ::"r"(to),
      "l"(&map), "r"(byte), "r"(token), "r"(done.address)
      : "memory");
}

FPX_INLINE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// wgmma's operand B, for the 32 bytes of each token that start at this address in a box.
FPX_INLINE i64 smem_descriptor(u32 address) {
  constexpr i64 kSwizzle128 = i64{1} << 62;
  constexpr i64 kEightTokens = 8 * kBoxBytes;
  return kSwizzle128 | kEightTokens / 16 << 32 | address / 16;
}

// An operand with no swizzle, whose rows each have 16 adjacent bytes, and 16 more `apart`.
FPX_INLINE i64 plain_descriptor(u32 address, int apart) {
  constexpr i64 kEightRows = 8 * 16;
  return kEightRows / 16 << 32 | i64{apart} / 16 << 16 | address / 16;
}

FPX_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FPX_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
FPX_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// wgmma writes its accumulators asynchronously, so their uses must not move across wgmma_wait.
FPX_INLINE void fence_operand(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
FPX_INLINE void fence_operand(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }
FPX_INLINE void fence_operand(const u8*& address) { asm volatile("" : "+l"(address)::"memory"); }
FPX_INLINE void fence_operand(u32& word) { asm volatile("" : "+r"(word)::"memory"); }

// Forces a copy into a new register. ptxas would drop a plain move, but cannot know that `zero` is
// 0.
FPX_INLINE void renew(u32& word, u32 zero) {
  asm volatile("xor.b32 %0, %0, %1;" : "+r"(word) : "r"(zero) : "memory");
}

template <class Sum, int kTiles, int kCount>
FPX_INLINE void fence_operands(Sum (&acc)[kTiles][kCount]) {
  FPX_UNROLL
  for (int i = 0; i < kTiles * kCount; ++i) fence_operand(acc[i % kTiles][i / kTiles]);
}

template <int kCount>
FPX_INLINE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
FPX_INLINE void acquire_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

FPX_INLINE void sync_warpgroup() {
  asm volatile("bar.sync %0, %1;" ::"r"(2 + thread_index() / kWarpgroupThreads),
               "n"(kWarpgroupThreads)
               : "memory");
}

// A named barrier that staggers two consumer warpgroups.
FPX_INLINE void ping_pong_arrive() { asm volatile("bar.arrive 1, 256;" ::: "memory"); }
FPX_INLINE void ping_pong_wait() { asm volatile("bar.sync 1, 256;" ::: "memory"); }

// It orders only the mbarriers' initialization, which costs much less than ordering all memory.
FPX_INLINE void arrive_at_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
FPX_INLINE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same address in another block of the cluster.
FPX_INLINE u32 map_to_block(int rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Both addresses come from map_to_block. The barrier counts the bytes.
FPX_INLINE void store_async(u32 to, const float* four, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, "
      "[%1];" ::"r"(to),
      "r"(barrier), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3])
      : "memory");
}

FPX_INLINE void load_shared(u32 address, float* four) {
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four[0]), "=f"(four[1]), "=f"(four[2]), "=f"(four[3])
               : "r"(address)
               : "memory");
}

template <class T>
FPX_INLINE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 sum;
  if constexpr (kSame<T, Float16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  }
  return sum;
}

}  // namespace fpx
