// Primitives that every AMD GPU has. A "pair" is two 16-bit floats in a word.
#pragma once

#include "codegen/device/common/dtypes.h"
#include "codegen/device/common/rounding.h"

#define FPX_KERNEL(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void

namespace fpx {

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));
using HalfPair = Vector<_Float16, 2>;
using ShortPair = Vector<short, 2>;

template <class T, class From>
FPX_INLINE auto as_vector(const From& from) {
  return __builtin_bit_cast(Vector<T, sizeof(From) / sizeof(T)>, from);
}

FPX_INLINE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
FPX_INLINE int block_x() { return __builtin_amdgcn_workgroup_id_x(); }
FPX_INLINE int block_y() { return __builtin_amdgcn_workgroup_id_y(); }
FPX_INLINE int block_count() {
  return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x();
}

// Moves a value that all lanes share to a scalar register, and address arithmetic with it.
FPX_INLINE int wave_uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

FPX_INLINE u8* shared_memory() {
  extern __attribute__((shared, aligned(16))) u8 fpx_shared[];
  return fpx_shared;
}

// Before ROCm 7 a barrier waits for all loads in flight, so a prefetch goes after it.
constexpr bool kBarrierKeepsLoadsInFlight = false;

// It orders only LDS, which is all that the waves of a block share.
FPX_INLINE void sync_block() {
#if __clang_major__ >= 20
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
#else
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
#endif
}

// A wave's LDS accesses run in order, so this only restrains the compiler.
FPX_INLINE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// Stops the scheduler from sinking a prefetch down to its first use to save registers.
FPX_INLINE void schedule_barrier() { __builtin_amdgcn_sched_barrier(0); }

// Hides that a value is loop-invariant. The optimiser would add it to a pointer outside the loop,
// and each load would then need a 64-bit addition of its own.
FPX_INLINE void keep_as_offset(u32& value) { asm("" : "+v"(value)); }

// On NVIDIA this hides how an address was summed.
template <class Byte>
FPX_INLINE Byte* keep_as_base(Byte* shared) {
  return shared;
}

// Hides that a loaded value is used in parts. The optimiser would load one of them a second time.
FPX_INLINE Words<4> keep_whole(const Words<4>& words) {
  auto whole = as_vector<u32>(words);
  asm("" : "+v"(whole));
  return __builtin_bit_cast(Words<4>, whole);
}

// Stops the optimiser from sinking a computation to its use, which would keep all its inputs live.
FPX_INLINE float keep_here(float value) {
  asm("" : "+v"(value));
  return value;
}

// A WMMA needs all lanes active. Older LLVM does not know that, and would sink it into a branch
// that holds all uses of its result.
FPX_INLINE float keep_in_all_lanes(float value) {
  asm volatile("" : "+v"(value));
  return value;
}

// The runtime then reports a hardware exception, and ends the process.
FPX_INLINE void stop_kernel(const char*) { __builtin_trap(); }

// AMD has no programmatic dependent launch (PDL), so the kernels of one stream never overlap.
FPX_INLINE void pdl_trigger() {}
FPX_INLINE void pdl_wait() {}
FPX_INLINE void prefetch_to_l2(const u8*, int) {}

template <int kCount, Reuse kReuse>
FPX_INLINE Words<kCount> load_words(const u8* address) {
  const auto* const from = reinterpret_cast<const Vector<u32, kCount>*>(address);
  return __builtin_bit_cast(Words<kCount>,
                            kReuse == Reuse::none ? __builtin_nontemporal_load(from) : *from);
}

FPX_INLINE void store_words(void* global, const Words<4>& words) {
  *static_cast<Words<4>*>(global) = words;
}

FPX_INLINE float shuffle(float value, int lane) {
  return as_float(__builtin_amdgcn_ds_bpermute(4 * lane, as_bits(value)));
}

FPX_INLINE float to_float(Float16 value) { return __builtin_bit_cast(_Float16, value.bits); }

template <class T>
FPX_INLINE T round_to(float value) {
  if constexpr (kSame<T, Float16>) {
    return {__builtin_bit_cast(u16, static_cast<_Float16>(value))};
  } else if constexpr (kSame<T, BFloat16>) {
    return round_to_bfloat16(value);
  } else {
    return value;
  }
}

template <class T>
FPX_INLINE u32 round_to_pair(float low, float high) {
  return round_to<T>(low).bits | u32{round_to<T>(high).bits} << 16;
}

// Four values to the bytes of a word, as encode_value rounds them. A NaN may give any code.
FPX_INLINE u32 encode_quad(Element element, const float (&values)[4]) {
#if FPX_FP8_ENCODING  // 0 on a GPU without fp8
  if (element.encoding == Encoding{FPX_FP8_ENCODING}) {
    // The instruction does not saturate.
    const float largest = largest_value(element);
    float inside[4];
    FPX_UNROLL
    for (int i = 0; i < 4; ++i) inside[i] = __builtin_amdgcn_fmed3f(values[i], -largest, largest);
    const int low = __builtin_amdgcn_cvt_pk_fp8_f32(inside[0], inside[1], 0, false);
    return __builtin_amdgcn_cvt_pk_fp8_f32(inside[2], inside[3], low, true);
  }
#endif
  return encode_each(element, values);
}

FPX_INLINE float fast_exp2(float value) { return __builtin_amdgcn_exp2f(value); }
FPX_INLINE float reciprocal_root(float value) { return __builtin_amdgcn_rsqf(value); }
FPX_INLINE float reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }

// The bits kMask of a and the rest of b, in one v_bfi_b32. The optimiser would split a mask whose
// value it knew into two, and merge the parts into each user.
template <u32 kMask>
FPX_INLINE u32 select_bits(u32 a, u32 b) {
  u32 mask = kMask;
  asm("" : "+s"(mask));
  u32 selected = (a & mask) | (b & ~mask);
  asm("" : "+v"(selected));
  return selected;
}

// Bytes kByte and kByte + 2, sign-extended to 16 bits and moved up by kShift. The bits under
// kShift are junk.
template <int kByte, int kShift>
FPX_INLINE u32 spread_bytes(u32 quad) {
  const ShortPair on_top = __builtin_bit_cast(ShortPair, kByte == 0 ? quad << 8 : quad);
  return __builtin_bit_cast(u32, on_top >> static_cast<short>(8 - kShift));
}

// Bytes 0 and 2 of each word, or its bytes 1 and 3, interleaved.
FPX_INLINE u32 alternate_bytes(u32 first, u32 second, bool odd) {
  return __builtin_amdgcn_perm(second, first, odd ? 0x07030501U : 0x06020400U);
}

// The low half of each word, or the high one.
FPX_INLINE u32 alternate_halves(u32 first, u32 second, bool odd) {
  return __builtin_amdgcn_perm(second, first, odd ? 0x07060302U : 0x05040100U);
}

// The nibbles from kLowBit of bytes kHalf and kHalf + 2 index 16 values, which are given as their
// low and their high bytes. v_perm_b32 picks among eight. Both halves share all but the last one.
template <int kHalf, int kLowBit>
FPX_INLINE u32 look_up_pair(const Words<4>& low, const Words<4>& high, u32 quad) {
  const u32 indices = quad >> kLowBit & 0x07070707U;
  const u32 sides = select_bits<0x04040404U>(quad >> (kLowBit + 1), 0x03020100U);
  const auto look_up = [&](const Words<4>& bytes) FPX_LAMBDA {
    return __builtin_amdgcn_perm(__builtin_amdgcn_perm(bytes.word[3], bytes.word[2], indices),
                                 __builtin_amdgcn_perm(bytes.word[1], bytes.word[0], indices),
                                 sides);
  };
  return alternate_bytes(look_up(low), look_up(high), kHalf == 1);
}

template <bool>
FPX_INLINE u32 swap_middle_bytes(u32 quad) {
  return __builtin_amdgcn_perm(0, quad, 0x03010200U);
}

// On pairs of signed 16-bit integers. A difference wraps around.
FPX_INLINE u32 subtract_shorts(u32 a, u32 b) {
  return __builtin_bit_cast(u32, as_vector<u16>(a) - as_vector<u16>(b));
}

FPX_INLINE u32 larger_shorts(u32 a, u32 b) {
  return __builtin_bit_cast(u32,
                            __builtin_elementwise_max(as_vector<short>(a), as_vector<short>(b)));
}

// There is no packed bfloat16 multiply, so weights are scaled as float16 and then converted.
constexpr bool kMultipliesBFloat16 = false;

template <class T>
FPX_INLINE u32 multiply_pairs(u32 a, u32 b) {
  static_assert(kSame<T, Float16>);
  return __builtin_bit_cast(u32, __builtin_bit_cast(HalfPair, a) * __builtin_bit_cast(HalfPair, b));
}

template <class T>
FPX_INLINE u32 add_pairs(u32 a, u32 b) {
  static_assert(kSame<T, Float16>);
  return __builtin_bit_cast(u32, __builtin_bit_cast(HalfPair, a) + __builtin_bit_cast(HalfPair, b));
}

// Truncates, which is exact for a decoded weight: it has at most eight significant bits.
FPX_INLINE u32 to_bfloat16_pair(Float16, u32 pair) {
  const HalfPair halves = __builtin_bit_cast(HalfPair, pair);
  return __builtin_amdgcn_perm(as_bits(halves[1]), as_bits(halves[0]), 0x07060302U);
}

template <int kHalf>
FPX_INLINE u32 repeat_half(u32 pair) {
  const HalfPair halves = __builtin_bit_cast(HalfPair, pair);
  return __builtin_bit_cast(u32, HalfPair{halves[kHalf], halves[kHalf]});
}

}  // namespace fpx
