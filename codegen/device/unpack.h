// Reads the packed layout into a lane's registers.
#pragma once

#include "layout.h"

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
    static_for<(kBits + 1) / 2>([&](auto plane) {
      constexpr int kFirst = 2 * decltype(plane)::value;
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
    static_for<quad_pieces(Spec::layout().element, kStep).count>([&](auto index) {
      constexpr int kIndex = decltype(index)::value;
      constexpr Piece kPiece = quad_pieces(Spec::layout().element, kStep).piece[kIndex];
      const u32 part = moved(words[row][kPiece.word], kPiece.shift, kPiece.wraps);
      quad = kIndex == 0 ? part : select_bits<kPiece.mask>(part, quad);
    });
    return quad;
  }
};

// The block scales of kRows adjacent rows of a tile, four steps a word.
template <class Spec, int kRows>
struct BlockScales {
  Words<2 * kRows> loaded;

  template <Reuse kReuse>
  FPX_INLINE void load(TileAddress tile, int first_row) {
    if constexpr (Spec::layout().has_block_scales()) {
      loaded = load_words<2 * kRows, kReuse>(tile.plus(kSteps * first_row) +
                                             Spec::layout().block_scale_offset(0));
    }
  }

  FPX_INLINE u32 word(int row, int step) const { return loaded.word[2 * row + step / 4]; }
};

}  // namespace fpx
