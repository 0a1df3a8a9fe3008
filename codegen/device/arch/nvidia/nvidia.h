// Primitives of NVIDIA GPUs, with the names and meanings of those in amd.h.
#pragma once

#include "codegen/device/common/dtypes.h"
#include "codegen/device/common/rounding.h"

#define FPX_KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__) void

namespace fpx {

FPX_INLINE int thread_index() { return threadIdx.x; }
FPX_INLINE int block_x() { return blockIdx.x; }
FPX_INLINE int block_y() { return blockIdx.y; }
FPX_INLINE int block_count() { return gridDim.x; }
FPX_INLINE int wave_uniform(int value) { return value; }

FPX_INLINE u8* shared_memory() {
  extern __shared__ __align__(16) u8 fpx_shared[];
  return fpx_shared;
}

// A prefetch goes before a barrier: nothing else stops ptxas from sinking it to its first use.
constexpr bool kBarrierKeepsLoadsInFlight = true;

FPX_INLINE void sync_block() { __syncthreads(); }
FPX_INLINE void sync_wave() { __syncwarp(); }
FPX_INLINE void schedule_barrier() {}
FPX_INLINE void keep_as_offset(u32&) {}
FPX_INLINE float keep_here(float value) { return value; }
FPX_INLINE float keep_in_all_lanes(float value) { return value; }
FPX_INLINE Words<4> keep_whole(const Words<4>& words) { return words; }

// Hides how an address in shared memory was summed. The optimiser would add each constant offset to
// one of its terms, at the cost of a register and an addition, where an immediate is free.
template <class Byte>
FPX_INLINE Byte* keep_as_base(Byte* shared) {
  u32 address = __cvta_generic_to_shared(shared);
  asm("" : "+r"(address));
  return static_cast<Byte*>(__cvta_shared_to_generic(address));
}

// The driver prints the reason, and fails the process's next call with a device-side assert.
FPX_INLINE void stop_kernel(const char* reason) { __assertfail(reason, "fpx", 0, "", 1); }

// Programmatic dependent launch (PDL), from sm_90: after pdl_trigger, the stream's next kernel may
// start. Until its pdl_wait it may only prefetch, since even the weights may be our output.
#if FPX_HAS_PDL
FPX_INLINE void pdl_trigger() { asm volatile("griddepcontrol.launch_dependents;"); }
FPX_INLINE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
FPX_INLINE void prefetch_to_l2(const u8* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}
#else
FPX_INLINE void pdl_trigger() {}
FPX_INLINE void pdl_wait() {}
FPX_INLINE void prefetch_to_l2(const u8*, int) {}
#endif

// L2 serves both kinds of reuse, and L1 neither.
template <int kCount, Reuse>
FPX_INLINE Words<kCount> load_words(const u8* address) {
  Words<kCount> loaded;
  u32* const word = loaded.word;
  if constexpr (kCount == 4) {
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "l"(address));
  } else if constexpr (kCount == 2) {
    asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                 : "=r"(word[0]), "=r"(word[1])
                 : "l"(address));
  } else {
    asm volatile("ld.global.L1::no_allocate.u32 %0, [%1];" : "=r"(word[0]) : "l"(address));
  }
  return loaded;
}

// NVRTC splits a plain store of a struct into words where it loses sight of the alignment.
FPX_INLINE void store_words(void* global, const Words<4>& words) {
  const u32* const word = words.word;
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(word[0]), "r"(word[1]),
               "r"(word[2]), "r"(word[3]));
}

FPX_INLINE float shuffle(float value, int lane) { return __shfl_sync(~0U, value, lane); }

FPX_INLINE float to_float(Float16 value) {
  float widened;
  asm("cvt.f32.f16 %0, %1;" : "=f"(widened) : "h"(value.bits));
  return widened;
}

template <class T>
FPX_INLINE T round_to(float value) {
  T rounded;
  if constexpr (kSame<T, Float16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
  } else if constexpr (kSame<T, BFloat16>) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(value));
#else
    rounded = round_to_bfloat16(value);
#endif
  } else {
    rounded = value;
  }
  return rounded;
}

template <class T>
FPX_INLINE u32 round_to_pair(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (kSame<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#else
  pair = round_to<T>(low).bits | u32{round_to<T>(high).bits} << 16;
#endif
  return pair;
}

// Four values to the bytes of a word, as encode_value rounds them.
FPX_INLINE u32 encode_quad(Element element, const float (&values)[4]) {
#if __CUDA_ARCH__ >= 890
  if (element.encoding == Encoding::top_is_nan) {
    u32 quad;
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
        : "=r"(quad)
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
    return quad;
  }
#endif
  return encode_each(element, values);
}

FPX_INLINE float fast_exp2(float value) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value));
  return power;
}

FPX_INLINE float reciprocal_root(float value) { return rsqrtf(value); }

FPX_INLINE float reciprocal(float value) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  return inverse;
}

template <u32 kMask>
FPX_INLINE u32 select_bits(u32 a, u32 b) {
  u32 selected;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(selected) : "r"(a), "r"(b), "n"(kMask));
  return selected;
}

template <int kByte, int kShift>
FPX_INLINE u32 spread_bytes(u32 quad) {
  if constexpr (kShift == 8) {
    return kByte == 0 ? quad << 8 : quad;
  } else {
    // A selector with its top bit set gives that byte's sign, eight times.
    u32 extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(quad), "n"(kByte == 0 ? 0xA280 : 0xB391));
    return extended << kShift;
  }
}

FPX_INLINE u32 alternate_bytes(u32 first, u32 second, bool odd) {
  return __byte_perm(first, second, odd ? 0x7351 : 0x6240);
}

// __byte_perm would spend an instruction on clearing the top bit of each selector.
FPX_INLINE u32 permute_bytes(u32 first, u32 second, u32 selectors) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(first), "r"(second), "r"(selectors));
  return picked;
}

// The ALU pipe is the limit here, so the FMA pipe gathers the selectors, as bytes 0, 2, 1 and 3.
template <int kHalf, int kLowBit>
FPX_INLINE u32 look_up_pair(const Words<4>& low, const Words<4>& high, u32 quad) {
  u32 indices;
  asm("dp2a.lo.u32.u32 %0, %1, 0x1001, 0;" : "=r"(indices) : "r"(quad >> kLowBit & 0x07070707U));
  // All ones in each byte whose code is 8 or more.
  const u32 is_upper = permute_bytes(quad << (4 - kLowBit), 0, 0xB9A8);
  // Only one operand can be an immediate, and ptxas would make a constant anew for each use.
  const u32 zero = threadIdx.z;
  const auto look_up = [&](const Words<4>& bytes) {
    u32 picked;
    asm("lop3.b32 %0, %1, %2, %3, 0xE4;"
        : "=r"(picked)
        : "r"(permute_bytes(bytes.word[2] + zero, bytes.word[3], indices)),
          "r"(permute_bytes(bytes.word[0] + zero, bytes.word[1], indices)), "r"(is_upper));
    return picked;
  };
  return __byte_perm(look_up(low), look_up(high), kHalf == 0 ? 0x5140 : 0x7362);
}

// Where decoding fills the ALU pipe, the FMA pipe can help: it adds 0xFF00 times the difference of
// the two bytes.
template <bool kSparesAlu>
FPX_INLINE u32 swap_middle_bytes(u32 quad) {
  if constexpr (!kSparesAlu) return __byte_perm(quad, 0, 0x3120);
  u32 difference;
  asm("dp4a.u32.s32 %0, %1, %2, 0;" : "=r"(difference) : "r"(quad), "r"(0x00FF0100));
  return difference * 0xFF00 + quad;
}

FPX_INLINE u32 alternate_halves(u32 first, u32 second, bool odd) {
  return __byte_perm(first, second, odd ? 0x7632 : 0x5410);
}

FPX_INLINE u32 subtract_shorts(u32 a, u32 b) { return __vsub2(a, b); }
FPX_INLINE u32 larger_shorts(u32 a, u32 b) { return __vmaxs2(a, b); }

constexpr bool kMultipliesBFloat16 = true;

template <class T>
FPX_INLINE u32 multiply_pairs(u32 a, u32 b) {
  u32 product;
  if constexpr (kSame<T, Float16>) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  } else {
    // sm_80 has no bfloat16 mul; adding -0 changes nothing.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000U));
  }
  return product;
}

template <class T>
FPX_INLINE u32 add_pairs(u32 a, u32 b) {
  u32 sum;
  if constexpr (kSame<T, Float16>) {
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(0x3F803F80U), "r"(b));
  }
  return sum;
}

FPX_INLINE u32 to_bfloat16_pair(Float16, u32 pair) {
  return __byte_perm(as_bits(to_float(Float16{static_cast<u16>(pair)})),
                     as_bits(to_float(Float16{static_cast<u16>(pair >> 16)})), 0x7632);
}

// Unlike a shift, this becomes a modifier of the instruction that uses it.
template <int kHalf>
FPX_INLINE u16 half_of(u32 pair) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  return halves[kHalf];
}

template <int kHalf>
FPX_INLINE u32 repeat_half(u32 pair) {
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half_of<kHalf>(pair)));
  return pair;
}

}  // namespace fpx
