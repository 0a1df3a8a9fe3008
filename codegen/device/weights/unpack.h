// Reads the packed layout into a lane's registers.
#pragma once

#include "codegen/device/common/layout.h"
#include "codegen/device/common/nested_scales.h"

namespace fpx {

// With a base that a loop keeps and a 32-bit offset, an AMD load needs no 64-bit arithmetic.
struct TileAddress {
  const u8* base;
  u32 offset;

  FPX_INLINE const u8* plus(u32 bytes) const { return base + (offset + bytes); }
};

// One quarter of kRows adjacent rows of a tile.
template <class Spec, int kRows>
struct Chunks {
  static constexpr int kBits = Spec::layout().element.bits();
  u32 words[kRows][kBits];

  // Reads quarter `quarter` + `later_quarters`; the second is a constant.
  template <Reuse kReuse>
  FPX_INLINE void load(TileAddress tile, int quarter, int first_row, int later_quarters = 0) {
    const int chunk = chunk_index(quarter, first_row);
    static_for<(kBits + 1) / 2>([&](auto word_pair) {
      constexpr int kFirst = 2 * decltype(word_pair)::value;
      constexpr int kCount = smaller(2, kBits - kFirst);
      const auto loaded = load_words<kRows * kCount, kReuse>(
          tile.plus(4 * kCount * chunk) +
          Spec::layout().word_offset(chunk_index(later_quarters, 0), kFirst));
      FPX_UNROLL
      for (int i = 0; i < kRows * kCount; ++i) {
        words[i / kCount][kFirst + i % kCount] = loaded.word[i];
      }
    });
  }

  // The bits that no code uses are junk.
  template <int kStep>
  FPX_INLINE u32 quad(int row) const {
    u32 quad = 0;
    static_for<quad_fields(Spec::layout().element, kStep).count>([&](auto index) {
      constexpr int kIndex = decltype(index)::value;
      constexpr BitField kField = quad_fields(Spec::layout().element, kStep).field[kIndex];
      const u32 part = moved(words[row][kField.word], kField.shift, kField.wraps);
      quad = kIndex == 0 ? part : select_bits<kField.mask>(part, quad);
    });
    return quad;
  }
};

// The block scales, or the zeros, of kRows adjacent rows of a tile. kSharingRows rows have one
// word.
template <ScaleType kType, int kGroups, int kBytes, int kRows, int kSharingRows = 1>
struct GroupScales {
  static_assert(kSharingRows == 1 || (kSharingRows * kBytes == 4 && kSharingRows % kRows == 0));
  static constexpr int kRowBytes = kBytes;
  static constexpr bool kSharesWord = kSharingRows > 1;
  static constexpr int kWords = larger(kRows * kRowBytes / 4, 1);
  static constexpr int kLoadWords = smaller(kWords, 4);
  // AMD's compiler would wait for a lone byte at once, to extend it. So its whole word is loaded.
  static constexpr bool kIsLoneByte = kRows * kRowBytes == 1 && !kSharesWord;
  u32 words[kWords];
  u32 lone_bit;

  FPX_INLINE static int offset(int first_row) { return kRowBytes * (first_row & -kSharingRows); }

  template <Reuse kReuse>
  FPX_INLINE void load(TileAddress tile, int first_row, int start) {
    const u8* const from = tile.plus(offset(first_row)) + start;
    if constexpr (kIsLoneByte) {
      words[0] = *reinterpret_cast<const u32*>(tile.plus(first_row & -4) + start);
      lone_bit = (first_row & 3) * 8;
    } else if constexpr (kRows * kRowBytes == 2 && !kSharesWord) {
      words[0] = *reinterpret_cast<const u16*>(from);
    } else if constexpr (kRowBytes != 0) {
      FPX_UNROLL
      for (int first = 0; first < kWords; first += kLoadWords) {
        const auto loaded = load_words<kLoadWords, kReuse>(from + 4 * first);
        FPX_UNROLL
        for (int i = 0; i < kLoadWords; ++i) words[first + i] = loaded.word[i];
      }
    }
  }

  FPX_INLINE static int bit(int row, int step) {
    return 8 * row * kRowBytes + step * kGroups / kSteps * bits_in_tile(kType);
  }
  FPX_INLINE u32 word(int row, int step) const {
    if constexpr (kIsLoneByte) return words[0] >> lone_bit;
    return words[bit(row, step) / 32];
  }
  FPX_INLINE u32 bits(int row, int step) const { return word(row, step) >> bit(row, step) % 32; }
  FPX_INLINE float value(int row, int step) const { return value_of(kType, bits(row, step)); }

  // The 16 bits that start at this byte of a row.
  FPX_INLINE u32 half(int row, int start) const {
    const int place = row * kRowBytes + start;
    return words[place / 4] >> (place % 4 * 8) & 0xFFFF;
  }
};

template <class Spec, int kRows>
struct GroupParams {
  static constexpr int kGroups = Spec::layout().groups();
  GroupScales<Spec::layout().block_scale, kGroups, Spec::layout().row_scale_bytes(), kRows> scales;
  GroupScales<Spec::layout().zero_type(), kGroups, Spec::layout().row_zero_bytes(), kRows,
              Spec::layout().rows_a_zero()>
      zeros;

  template <Reuse kReuse>
  FPX_INLINE void load(TileAddress tile, int first_row) {
    scales.template load<kReuse>(tile, first_row, Spec::layout().scales_offset(0));
    zeros.template load<kReuse>(tile, first_row, Spec::layout().zeros_offset(0));
  }

  template <int kStart>
  FPX_INLINE u32 record_half(int row) const {
    constexpr int kHead = Spec::layout().row_scale_bytes();
    if constexpr (kStart < kHead) {
      return scales.half(row, kStart);
    } else {
      return zeros.half(row, kStart - kHead);
    }
  }

  // The record's bits from kStart, a multiple of 16, as far as kEnd or further.
  template <int kStart, int kEnd>
  FPX_INLINE u32 record_window(int row) const {
    static_assert(kEnd - kStart <= 32);
    u32 window = record_half<kStart / 8>(row);
    if constexpr (kEnd - kStart > 16) window |= record_half<kStart / 8 + 2>(row) << 16;
    return window;
  }

  // A two-level scale, or with kTerm 1 a minimum, whose integer starts at kLowBit. It is exact. The
  // integer is masked where it lies and read as a float32 subnormal, which takes no conversion.
  template <int kTerm, int kLowBit>
  FPX_INLINE float times_its_factor(int row, u32 window) const {
    constexpr u32 kMask = ((1U << Spec::layout().field_bits) - 1) << kLowBit;
    float field = as_float(window & kMask) * power_of_two(126 - kLowBit);
    if constexpr (constexpr int kBias = Spec::layout().field_bias(); kBias != 0) {
      field -= kBias * power_of_two(-23);
    }
    return field * (value_of(ScaleType::float16, record_half<2 * kTerm>(row)) * power_of_two(23));
  }

  template <int kTerm, int kStep>
  FPX_INLINE float two_level(int row) const {
    constexpr int kStart = Spec::layout().field_start(kTerm, kStep * kGroups / kSteps);
    return times_its_factor<kTerm, kStart % 16>(
        row, record_window<kStart / 16 * 16, kStart + Spec::layout().field_bits>(row));
  }

  // The same for group kFirstGroup + index.
  template <int kTerm, int kFirstGroup>
  FPX_INLINE float one_of_four(int row, u32 index) const {
    constexpr int kStart = Spec::layout().field_start(kTerm, kFirstGroup);
    constexpr int kBits = Spec::layout().field_bits;
    const u32 window = record_window<kStart / 16 * 16, kStart + 4 * kBits>(row);
    return times_its_factor<kTerm, kStart % 16>(row, window >> index * kBits);
  }

  FPX_INLINE float nested(u32 record, int group, float level) const {
    return nested_scale(record, group, level, as_float(zeros.words[0]));
  }

  template <int kStep>
  FPX_INLINE float scale(int row) const {
    if constexpr (Spec::layout().has_two_levels()) {
      return two_level<0, kStep>(row);
    } else if constexpr (Spec::layout().is_nested()) {
      constexpr int kGroup = kStep * kGroups / kSteps;
      return nested(scales.words[row], kGroup, load_level(level_index(scales.words[row], kGroup)));
    } else {
      return scales.value(row, kStep);
    }
  }

  template <int kStep>
  FPX_INLINE float zero(int row) const {
    if constexpr (Spec::layout().has_two_levels()) {
      return -two_level<1, kStep>(row);
    } else {
      return zeros.value(row, kStep);
    }
  }
};

}  // namespace fpx
