// Reads tiles with the vectors of one instruction set. A vector's lanes are rows of the weight.
//
// Everything here has internal linkage or is evaluated at compile time: the linker must not pick an
// AVX-512 copy of a function that others share.
#pragma once

#include <utility>

#if defined(FPX_AVX512) || defined(FPX_AVX2)
#include <immintrin.h>
#endif

#include "csrc/cpu/block_kernels.h"

namespace fpx::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

#ifdef FPX_AVX512
constexpr int kLanes = 16;
#elif defined(FPX_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Bits = u32 __attribute__((vector_size(4 * kLanes)));

template <class Vector>
Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Floats vector) { __builtin_memcpy(to, &vector, sizeof vector); }

// With one rounding, also where the instruction set has no such instruction.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

template <int kShift>
Bits shift_up(Bits bits) {
  if constexpr (kShift >= 0) {
    return bits << kShift;
  } else {
    return bits >> -kShift;
  }
}

template <BitField kField>
Bits move_field(Bits word) {
  if constexpr (kField.wraps) {
    return shift_up<kField.shift>(word) | shift_up<kField.shift - 32>(word);
  } else {
    return shift_up<kField.shift>(word);
  }
}

// Word kWord of each of kLanes pairs of words.
template <int kWord, int... kLane>
Bits load_every_other(const u8* pairs, std::integer_sequence<int, kLane...>) {
  const Bits low = load<Bits>(pairs);
  const Bits high = load<Bits>(pairs + sizeof(Bits));
#ifdef __clang__
  return __builtin_shufflevector(low, high, (2 * kLane + kWord)...);
#else
  return __builtin_shuffle(low, high, Bits{(2 * kLane + kWord)...});
#endif
}

template <int kWord>
Bits load_every_other(const u8* pairs) {
  return load_every_other<kWord>(pairs, std::make_integer_sequence<int, kLanes>{});
}

// decode_code, for byte kByte of each lane. Float32 subnormals would be slow here.
template <Element kElement, int kByte>
Floats decode_float(Bits quads) {
  constexpr int kPosition = 23 - kElement.mantissa_bits;
  constexpr int kShift = kPosition - 8 * kByte - magnitude_shift(kElement);
  constexpr u32 kMask = kElement.magnitude_mask() << kPosition;
  constexpr u32 kRebias = static_cast<u32>(127 - kElement.bias()) << 23;
  constexpr float kSmallestNormal = __builtin_bit_cast(float, kRebias + (1U << 23));

  const Bits placed = shift_up<kShift>(quads) & kMask;
  const auto normal = __builtin_bit_cast(Floats, placed + kRebias);
  const Floats subnormal = 2 * normal - kSmallestNormal;
  const auto magnitude = __builtin_bit_cast(Bits, subnormal < normal ? subnormal : normal);
  const Bits sign = shift_up<24 - 8 * kByte>(quads) & 0x80000000U;
  if constexpr (kElement.encoding == Encoding::unsigned_zero) {
    const Bits or_nan = (placed | sign) == 0x80000000U ? kNanBits : magnitude;
    return __builtin_bit_cast(Floats, or_nan | sign);
  } else if constexpr (kElement.has_nan()) {
    constexpr u32 kFirstSpecial = (kElement.largest_code() + 1) << kPosition;
    constexpr u32 kItsBits = kElement.encoding == Encoding::ieee ? kInfinityBits : kNanBits;
    const Bits or_first = placed == kFirstSpecial ? kItsBits : magnitude;
    const Bits or_nan = placed > kFirstSpecial ? kNanBits : or_first;
    return __builtin_bit_cast(Floats, or_nan | sign);
  } else {
    return __builtin_bit_cast(Floats, magnitude | sign);
  }
}

// By the low four bits of each lane.
inline Floats look_up(const TableValues& table, Bits codes) {
#ifdef FPX_AVX512
  return _mm512_maskz_permutexvar_ps(0xFFFF, __builtin_bit_cast(__m512i, codes),
                                     load<Floats>(table.of));
#elif defined(FPX_AVX2)
  const auto indices = __builtin_bit_cast(__m256i, codes);
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load<Floats>(table.of), indices),
                          _mm256_permutevar8x32_ps(load<Floats>(table.of + kLanes), indices),
                          __builtin_bit_cast(Floats, codes << 28));
#else
  Floats values{};
  for (int i = 0; i < kLanes; ++i) values[i] = table.of[codes[i] % kTableSize];
  return values;
#endif
}

template <Element kElement>
struct TileDecoder {
  static constexpr Layout kLayout{kElement};
  static constexpr int kBits = kElement.bits();

  static void load_chunks(const u8* tile, int chunk, Bits (&words)[kBits]) {
    static_for<kBits>([&](auto index) {
      constexpr int kWord = decltype(index)::value;
      constexpr int kPlane = kLayout.word_offset(0, kWord / 2 * 2);
      constexpr int kStride = kLayout.word_offset(1, kWord) - kLayout.word_offset(0, kWord);
      const u8* const from = tile + kPlane + i64{kStride} * chunk;
      words[kWord] = kStride == 4 ? load<Bits>(from) : load_every_other<kWord % 2>(from);
    });
  }

  template <int kStep>
  static Bits gather_quads(const Bits (&words)[kBits]) {
    Bits quads{};
    static_for<quad_fields(kLayout.element, kStep).count>([&](auto index) {
      constexpr int kIndex = decltype(index)::value;
      constexpr BitField kField = quad_fields(kLayout.element, kStep).field[kIndex];
      const Bits moved = move_field<kField>(words[kField.word]);
      quads = kIndex == 0 ? moved : (moved & kField.mask) | (quads & ~kField.mask);
    });
    return quads;
  }

  template <int kByte>
  static Floats weights(Bits quads, const TileScaling& scaling, int group, int row) {
    const auto block_scale = load<Floats>(scaling.block_scales[group] + row);
    const auto row_scale = load<Floats>(scaling.row_scales + row);
    if constexpr (kElement.is_integer()) {
      constexpr u32 kMask = byte_mask(kElement);
      constexpr float kZero = __builtin_bit_cast(float, kMagicBits + kElement.sign_bit());
      const Floats value = __builtin_bit_cast(Floats, (quads >> 8 * kByte & kMask) + kMagicBits) -
                           kZero - load<Floats>(scaling.zero_points[group] + row);
      if (scaling.zero_kind == ZeroKind::offset) {
        return multiply_add(value, block_scale, load<Floats>(scaling.offsets[group] + row)) *
               row_scale;
      }
      return value * (block_scale * row_scale);
    } else if constexpr (kElement.is_table()) {
      return look_up(scaling.table, quads >> 8 * kByte) * (block_scale * row_scale);
    } else {
      return decode_float<kElement, kByte>(quads) * (block_scale * row_scale);
    }
  }

  __attribute__((flatten)) static void decode(const u8* tile, const TileScaling& scaling,
                                              float* __restrict block) {
    for (int row = 0; row < kTileN; row += kLanes) {
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        Bits words[kBits];
        load_chunks(tile, kTileN * quarter + row, words);
        constexpr i64 kQuarterStride = i64{k_in_step(1, 0)} * kBlockN;
        float* const out = block + quarter * kQuarterStride + row;
        static_for<kSteps>([&](auto step) {
          constexpr int kStep = decltype(step)::value;
          const Bits quads = gather_quads<kStep>(words);
          static_for<4>([&](auto byte) {
            constexpr int kByte = decltype(byte)::value;
            constexpr i64 kK = kStep * kStepK + k_in_step(0, kByte);
            store(out + kK * kBlockN,
                  weights<kByte>(quads, scaling, kStep * scaling.groups / kSteps, row));
          });
        });
      }
    }
  }

  // ElementKernels::Dot. A table's values need float32, which PackedDot does not decode to.
  __attribute__((flatten)) static void table_dot(const u8* tile, const TileScaling& scaling,
                                                 const float* x, float* sums) {
    for (int row = 0; row < kTileN; row += kLanes) {
      Floats steps[kSteps] = {};
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        Bits words[kBits];
        load_chunks(tile, kTileN * quarter + row, words);
        static_for<4 * kSteps>([&](auto index) {
          constexpr int kStep = decltype(index)::value / 4;
          constexpr int kByte = decltype(index)::value % 4;
          constexpr int kK = kStep * kStepK + k_in_step(0, kByte);
          steps[kStep] +=
              look_up(scaling.table, gather_quads<kStep>(words) >> 8 * kByte) * x[kK + 2 * quarter];
        });
      }
      Floats total{};
      for (int step = 0; step < kSteps; ++step) {
        const int group = step * scaling.groups / kSteps;
        total += steps[step] * load<Floats>(scaling.block_scales[group] + row);
      }
      store(sums + row, load<Floats>(sums + row) + total * load<Floats>(scaling.row_scales + row));
    }
  }
};

}  // namespace
}  // namespace fpx::cpu
