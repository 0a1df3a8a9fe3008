// The packed layout of an [N, K] weight, which docs/file-format.md explains. The host and the
// kernels share this file. A row is an index along N, and a token is an index along M.
// clang-format off
//
//   weight   [ceil(N/16)][ceil(K/128)] tiles
//   tile     64 chunks, interleaved 8 bytes at a time, then block scales and zeros, [16][groups],
//            or the two parts of 16 records
//   step     16 adjacent k. A tile has 8 steps, and an MMA covers one or two
//   quarter  the four k of each step that one lane feeds to the MMA: 2 * quarter + {0, 8, 1, 9}
//   quad     the four codes of one row, quarter and step, unpacked to one a byte in that order
//   chunk    the 8 quads of one row and quarter: 32 codes of b bits, packed in b words
//
// clang-format on
#pragma once

#include "codegen/device/common/scaling.h"

namespace fpx {

constexpr int kLayoutVersion = 1;
constexpr int kTileN = 16;
constexpr int kTileK = 128;
constexpr int kStepK = 16;
constexpr int kSteps = kTileK / kStepK;
constexpr int kVectorK = 8;  // the activations in one 16-byte vector
constexpr int kQuarters = 4;
constexpr int kChunks = kQuarters * kTileN;
constexpr int kMaxBits = 8;
constexpr int kMeanRows = 4;  // that share the float32 mean of their nested scales
constexpr u32 kEachByte = 0x01010101U;

// Every weight has one float32 scale a row. Each group of k may also have a block scale and a zero.
struct Layout {
  Element element;
  ScaleType block_scale = ScaleType::none;
  int group_size = kTileK;
  ZeroKind zero_kind = ZeroKind::none;
  ScaleType zero_point_type = ScaleType::float16;
  int field_bits = 0;  // of the integers in two-level scales

  FPX_INLINE constexpr bool has_groups() const {
    return block_scale != ScaleType::none || zero_kind != ZeroKind::none;
  }
  FPX_INLINE constexpr int groups() const { return kTileK / group_size; }
  FPX_INLINE constexpr ScaleType zero_type() const {
    if (zero_kind == ZeroKind::none) return ScaleType::none;
    return zero_kind == ZeroKind::offset ? block_scale : zero_point_type;
  }

  // With two levels, each row of a tile has a record of bit fields: a float16 for its scales, one
  // for any minimums, and then the integers that each of those multiplies, one a group. An offset
  // is minus its minimum.
  FPX_INLINE constexpr bool has_two_levels() const { return block_scale == ScaleType::two_level; }
  FPX_INLINE constexpr int record_terms() const { return zero_kind == ZeroKind::none ? 1 : 2; }
  FPX_INLINE constexpr int field_start(int term, int group) const {
    return 16 * record_terms() + (term * groups() + group) * field_bits;
  }
  // With nested scales a record is one word and a mean, of which a tile keeps one for kMeanRows.
  FPX_INLINE constexpr bool is_nested() const { return block_scale == ScaleType::nested; }
  FPX_INLINE constexpr bool has_records() const { return has_two_levels() || is_nested(); }
  FPX_INLINE constexpr int record_bytes() const {
    if (is_nested()) return 8;
    return has_two_levels() ? (field_start(record_terms(), 0) + 15) / 16 * 2 : 0;
  }
  // Without minimums the integers are signed, and are stored plus this.
  FPX_INLINE constexpr int field_bias() const {
    return zero_kind == ZeroKind::none ? 1 << field_bits >> 1 : 0;
  }

  FPX_INLINE constexpr int rows_a_zero() const { return is_nested() ? kMeanRows : 1; }

  // A record is cut in two, where the scales and the zeros would be, so that each is one load.
  FPX_INLINE constexpr int row_scale_bytes() const {
    if (is_nested()) return 4;
    if (has_two_levels()) return record_bytes() >= 8 ? 8 : 4;
    return groups() * bytes_of(block_scale);
  }
  FPX_INLINE constexpr int row_zero_bytes() const {
    if (has_records()) return (record_bytes() - row_scale_bytes()) / rows_a_zero();
    return groups() * bits_in_tile(zero_type()) / 8;
  }

  // NVFP4's code times its scale is exact in 16 bits, so the scale is applied before the MMA. Any
  // other scale is applied to the float32 accumulator, except where Spec::kRoundsWeights.
  FPX_INLINE constexpr bool scales_weights() const {
    return block_scale == ScaleType::e4m3 && group_size == kStepK && element.exponent_bits == 2;
  }
  FPX_INLINE constexpr bool scales_accumulators() const {
    return (block_scale != ScaleType::none && !scales_weights()) || zero_kind == ZeroKind::offset;
  }

  // Where a row's block scales and zeros start in its tile.
  FPX_INLINE constexpr int scales_offset(int row) const {
    return kChunks * 4 * element.bits() + row * row_scale_bytes();
  }
  FPX_INLINE constexpr int zeros_offset(int row) const {
    return scales_offset(kTileN) + row * row_zero_bytes();
  }
  FPX_INLINE constexpr int tile_bytes() const { return zeros_offset(kTileN); }

  // A chunk's words are stored in pairs. With an odd number, the chunks' last words follow each
  // other.
  FPX_INLINE constexpr int word_offset(int chunk, int word) const {
    const bool unpaired = word == element.bits() - 1 && word % 2 == 0;
    return word / 2 * kChunks * 8 + (unpaired ? 4 * chunk : 8 * chunk + 4 * (word % 2));
  }
};

FPX_INLINE constexpr i64 tile_count(i64 size_n, i64 size_k) {
  return ceil_div(size_n, kTileN) * ceil_div(size_k, kTileK);
}

FPX_INLINE constexpr int chunk_index(int quarter, int row) { return kTileN * quarter + row; }

FPX_INLINE constexpr int k_in_step(int quarter, int byte) {
  return 2 * quarter + 8 * (byte % 2) + byte / 2;
}

// In a quad's byte the sign is the top bit, and the magnitude is shifted left by this much. Where
// the format allows it, the byte is then the high half of a float16.
FPX_INLINE constexpr int magnitude_shift(Element element) {
  return smaller(larger(2 - element.mantissa_bits, 0), 7 - element.magnitude_bits());
}

// An integer is stored in the low bits, biased so that its most negative value is 0. A table's
// index is stored like an unsigned integer.
FPX_INLINE constexpr u32 code_to_byte(Element element, u32 code) {
  if (!element.is_float()) return code ^ element.integer_bias();
  return (code >> element.magnitude_bits() << 7) |
         ((code & element.magnitude_mask()) << magnitude_shift(element));
}

FPX_INLINE constexpr u32 byte_mask(Element element) {
  return code_to_byte(element, element.magnitude_mask()) |
         code_to_byte(element, element.sign_bit());
}

// Part of a quad: `chunk[word] << shift & mask`. If it `wraps`, the shift is a rotation.
struct BitField {
  int word;
  int shift;
  u32 mask;
  bool wraps;
};

struct QuadFields {
  int count;
  BitField field[kMaxBits];
};

FPX_INLINE constexpr u32 moved(u32 word, int shift, bool wraps) {
  if (wraps) return word << (shift & 31) | word >> (-shift & 31);
  return shift >= 0 ? word << shift : word >> -shift;
}

FPX_INLINE constexpr int nth_set_bit(u32 mask, int n) {
  int bit = 0;
  while ((mask >> bit & 1) == 0 || n-- > 0) ++bit;
  return bit;
}

// The first quads have a word each. The other quads are spread over the unused bits of those words,
// lowest first: a float's sign, then its magnitude. One rotation then moves a sign together with
// the next byte's lowest bit.
FPX_INLINE constexpr QuadFields quad_fields(Element element, int step) {
  const int bits = element.bits();
  const u32 used = byte_mask(element);
  if (step < bits) return {1, {{step, 0, used * kEachByte, false}}};

  QuadFields fields{};
  for (int bit = 0; bit < bits; ++bit) {
    const int spare = (step - bits) * bits + bit;
    const int word = spare / (8 - bits);
    const int position = nth_set_bit(used, element.is_float() ? (bit + bits - 1) % bits : bit);
    const int shift = position - nth_set_bit(~used, spare % (8 - bits));
    const bool wraps =
        bit == 1 && word == fields.field[0].word && shift + 8 == fields.field[0].shift;
    int i = 0;
    while (!wraps && i < fields.count &&
           (fields.field[i].word != word || fields.field[i].shift != shift)) {
      ++i;
    }
    if (i == fields.count) fields.field[fields.count++] = {word, shift, 0, false};
    fields.field[i].wraps |= wraps;
    fields.field[i].mask |= kEachByte << position;
  }
  return fields;
}

}  // namespace fpx
