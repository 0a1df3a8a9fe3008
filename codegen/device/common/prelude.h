// The little that the kernels need from a standard library. Run-time compilers have no standard
// headers, and hipRTC's built-in one claims names such as uint64_t.
#pragma once

#if defined(__CUDACC_RTC__)
#define FPX_INLINE __device__ __forceinline__
#define FPX_FLATTEN
#define FPX_LAMBDA
#define FPX_UNROLL _Pragma("unroll")
#elif defined(__HIP__)
#define FPX_INLINE __attribute__((device)) __attribute__((always_inline)) inline
#define FPX_FLATTEN __attribute__((flatten))
#define FPX_LAMBDA __attribute__((always_inline))  // for one that static_for does not call
#define FPX_UNROLL _Pragma("unroll")
#else
#define FPX_INLINE inline
#define FPX_FLATTEN
#define FPX_LAMBDA
#define FPX_UNROLL
#endif

namespace fpx {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

// Words that move in one load or store.
template <int kCount>
struct alignas(4 * kCount) Words {
  u32 word[kCount];
};

// A cache hint. Data that no other block reads should not evict the data that they do read.
enum class Reuse : u8 { none, some };

#ifdef __CUDACC_RTC__
FPX_INLINE float as_float(u32 bits) { return __uint_as_float(bits); }
FPX_INLINE u32 as_bits(float value) { return __float_as_uint(value); }
FPX_INLINE float larger_float(float a, float b) { return fmaxf(a, b); }
#else
FPX_INLINE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
FPX_INLINE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
// Both must be non-negative. It compares bits, since the CPU may be set to flush subnormals.
FPX_INLINE float larger_float(float a, float b) { return as_bits(a) < as_bits(b) ? b : a; }
#endif

FPX_INLINE float power_of_two(int exponent) {
  return as_float(static_cast<u32>(exponent + 127) << 23);
}

template <class T>
FPX_INLINE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FPX_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

FPX_INLINE constexpr i64 ceil_div(i64 value, i64 divisor) {
  return (value + divisor - 1) / divisor;
}

template <bool kIsFirst, class First, class Second>
struct Either {
  using Type = First;
};
template <class First, class Second>
struct Either<false, First, Second> {
  using Type = Second;
};

template <int kValue>
struct Index {
  static constexpr int value = kValue;
};

// A loop whose index is a constant expression in its body. A body that became a real call would
// put the kernel's registers in scratch memory.
template <int kEnd, int kBegin = 0, class Body>
FPX_FLATTEN FPX_INLINE void static_for(Body&& body) {
  if constexpr (kBegin < kEnd) {
    body(Index<kBegin>{});
    static_for<kEnd, kBegin + 1>(body);
  }
}

}  // namespace fpx
