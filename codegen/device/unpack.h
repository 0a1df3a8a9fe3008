// Reads the packed layout into a lane's registers.
#pragma once

#include "layout.h"

namespace fpx {

// One quarter of kRows adjacent rows of a tile.
template <class Spec, int kRows>
struct Chunks {
  static constexpr int kBits = Spec::layout().element.bits();
  u32 words[kRows][kBits];

  template <Reuse kReuse>
  FPX_INLINE void load(const u8* tile, int quarter, int first_row) {
    const int chunk = chunk_index(quarter, first_row);
    static_for<(kBits + 1) / 2>([&](auto plane) {
      constexpr int kFirst = 2 * decltype(plane)::value;
      constexpr int kCount = smaller(2, kBits - kFirst);
      const auto loaded =
          load_words<kRows * kCount, kReuse>(tile + Spec::layout().word_offset(chunk, kFirst));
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
      const u32 moved = shifted(words[row][kPiece.word], kPiece.shift);
      quad = kIndex == 0 ? moved : select_bits<kPiece.mask>(moved, quad);
    });
    return quad;
  }
};

// The block scales of kRows adjacent rows of a tile, four steps a word.
template <class Spec, int kRows>
struct BlockScales {
  Words<2 * kRows> loaded;

  template <Reuse kReuse>
  FPX_INLINE void load(const u8* tile, int first_row) {
    if constexpr (Spec::layout().has_block_scales()) {
      loaded = load_words<2 * kRows, kReuse>(tile + Spec::layout().block_scale_offset(first_row));
    }
  }

  FPX_INLINE u32 word(int row, int step) const { return loaded.word[2 * row + step / 4]; }
};

}  // namespace fpx
