// The packed layout, which docs/layout.md explains. Shared by the host and the kernels.
//
//   weight  [ceil(N/16)][ceil(K/128)] tiles
//   tile    64 chunks, interleaved 8 bytes at a time, then its block scales [16 rows][8 steps]
//   chunk   number 16 * quarter + row: one word for each bit of a code, holding 8 quads
//   quad    number `step`: four codes, one a byte, at k = 16 * step + 2 * quarter + {0, 8, 1, 9}
#pragma once

#include "element.h"

namespace fpx {

constexpr int kLayoutVersion = 1;
constexpr int kTileRows = 16;
constexpr int kTileDepth = 128;
constexpr int kStepDepth = 16;
constexpr int kSteps = kTileDepth / kStepDepth;
constexpr int kQuarters = 4;
constexpr int kChunks = kQuarters * kTileRows;
constexpr int kMaxBits = 8;
constexpr u32 kEachByte = 0x01010101U;

// Every weight has one float32 scale a row. This is the scale that it has besides.
enum class BlockScale : u8 { none, e4m3_per_16 };

struct Layout {
  Element element;
  BlockScale block_scale;

  FPX_INLINE constexpr bool has_block_scales() const { return block_scale != BlockScale::none; }
  FPX_INLINE constexpr int code_bytes() const { return kChunks * 4 * element.bits(); }
  FPX_INLINE constexpr int tile_bytes() const {
    return code_bytes() + (has_block_scales() ? kTileRows * kSteps : 0);
  }
  FPX_INLINE constexpr int block_scale_offset(int row) const { return code_bytes() + kSteps * row; }

  // Words go two by two. With an odd number, the last ones lie 4 bytes apart.
  FPX_INLINE constexpr int word_offset(int chunk, int word) const {
    const bool unpaired = word == element.bits() - 1 && word % 2 == 0;
    return word / 2 * kChunks * 8 + (unpaired ? 4 * chunk : 8 * chunk + 4 * (word % 2));
  }
};

FPX_INLINE constexpr i64 tile_count(i64 rows, i64 depth) {
  return ceil_div(rows, kTileRows) * ceil_div(depth, kTileDepth);
}

FPX_INLINE constexpr int chunk_index(int quarter, int row) { return kTileRows * quarter + row; }

FPX_INLINE constexpr int depth_in_step(int quarter, int byte) {
  return 2 * quarter + 8 * (byte % 2) + byte / 2;
}

// In its byte a code has the sign on top and the magnitude this far up. Where it fits, the byte is
// then the high half of a float16.
FPX_INLINE constexpr int magnitude_shift(Element element) {
  return smaller(larger(2 - element.mantissa_bits, 0), 7 - element.magnitude_bits());
}

FPX_INLINE constexpr u32 code_to_byte(Element element, u32 code) {
  return (code >> element.magnitude_bits() << 7) |
         ((code & element.magnitude_mask()) << magnitude_shift(element));
}

FPX_INLINE constexpr u32 byte_to_code(Element element, u32 byte) {
  return ((byte >> 7 & 1) << element.magnitude_bits()) |
         (byte >> magnitude_shift(element) & element.magnitude_mask());
}

// The bits `mask` of a quad are those of one of the chunk's words, moved up by `shift`.
// If it `wraps`, the move is a rotation.
struct Piece {
  int word;
  int shift;
  u32 mask;
  bool wraps;
};

struct QuadPieces {
  int count;
  Piece piece[kMaxBits];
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

// The first quads have a word each. The others fill the bits that those leave spare, lowest first:
// the sign, then the magnitude. A sign and the next byte's lowest bit can then move as one piece.
FPX_INLINE constexpr QuadPieces quad_pieces(Element element, int step) {
  const int bits = element.bits();
  const u32 used = code_to_byte(element, (1U << bits) - 1);
  if (step < bits) return {1, {{step, 0, used * kEachByte, false}}};

  QuadPieces pieces{};
  for (int bit = 0; bit < bits; ++bit) {
    const int spare = (step - bits) * bits + bit;
    const int word = spare / (8 - bits);
    const int position = bit == 0 ? 7 : nth_set_bit(used, bit - 1);
    const int shift = position - nth_set_bit(~used, spare % (8 - bits));
    const bool wraps =
        bit == 1 && word == pieces.piece[0].word && shift + 8 == pieces.piece[0].shift;
    int i = 0;
    while (!wraps && i < pieces.count &&
           (pieces.piece[i].word != word || pieces.piece[i].shift != shift)) {
      ++i;
    }
    if (i == pieces.count) pieces.piece[pieces.count++] = {word, shift, 0, false};
    pieces.piece[i].wraps |= wraps;
    pieces.piece[i].mask |= kEachByte << position;
  }
  return pieces;
}

}  // namespace fpx
