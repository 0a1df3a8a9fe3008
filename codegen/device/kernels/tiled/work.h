// Which output tile a block of the tiled kernel computes, and over which part of K.
//
// Tiles are numbered in strips of Spec::kRasterN along N, and each strip covers all of M. The
// blocks that run at one time then share both weights and activations in L2.
//
// The first tiles have a block each. The others are too few to fill the GPU, so Spec::kSplitK
// blocks share each of them, and a second launch adds their sums (see gemm/split_k.h).
#pragma once

#include "codegen/device/gemm/output_block.h"

namespace fpx {

template <class Spec>
using TiledBlock = typename Spec::template Block<Spec::kWaves * Spec::kNTiles * kTileN>;

// The stages that a K tile fills.
template <class Spec>
constexpr int kTileParts = kSteps / kQuadsPerStep<Spec> / Spec::kStageSteps;

struct KTiles {
  int first;
  int end;

  // A loop prefetches its last tile again, which is cheaper than a peeled copy of its code.
  FPX_INLINE int clamped(int k_tile) const { return smaller(k_tile, end - 1); }
};

template <class Spec>
struct Work {
  static constexpr int kKTiles = TiledBlock<Spec>::kKTiles;
  static_assert(kKTiles >= Spec::kSplitK);

  int n_block;
  int m_block;
  int split_tile = -1;  // among the tiles that are split
  int split = 0;

  // A whole tile of the only block of tokens.
  FPX_INLINE explicit Work(int own_n_block) : n_block(own_n_block), m_block(0) {}

  FPX_INLINE Work(i64 size_m, u32 index, u32 whole_tiles) {
    const u32 m_blocks = (u32(size_m) + Spec::kBlockM - 1) / Spec::kBlockM;
    u32 tile = by_chiplet(index, whole_tiles);
    if (Spec::kSplitK > 1 && index >= whole_tiles) {
      const u32 split_tiles = Spec::kNBlocks * m_blocks - whole_tiles;
      const u32 rank = by_chiplet(index - whole_tiles, split_tiles * Spec::kSplitK);
      split = wave_uniform(rank / split_tiles);
      split_tile = rank - split * split_tiles;
      tile = whole_tiles + split_tile;
    }

    constexpr u32 kLastStrip = (Spec::kNBlocks - 1) / Spec::kRasterN;
    constexpr u32 kLastWidth = Spec::kNBlocks - kLastStrip * Spec::kRasterN;
    const u32 strip = wave_uniform(tile / (Spec::kRasterN * m_blocks));
    const u32 place = tile - strip * Spec::kRasterN * m_blocks;
    const bool is_last = strip == kLastStrip;
    m_block = is_last ? place / kLastWidth : place / Spec::kRasterN;
    n_block = strip * Spec::kRasterN + (is_last ? place % kLastWidth : place % Spec::kRasterN);
  }

  // Blocks go to the chiplets in turn, and each has its own L2. This gives it a run of neighbours.
  FPX_INLINE static u32 by_chiplet(u32 index, u32 count) {
    const u32 chiplet = index % Spec::kChiplets;
    return chiplet * (count / Spec::kChiplets) + smaller(chiplet, count % Spec::kChiplets) +
           index / Spec::kChiplets;
  }

  FPX_INLINE bool is_split() const { return Spec::kSplitK > 1 && split_tile >= 0; }

  FPX_INLINE KTiles k_tiles() const {
    if (!is_split()) return {0, kKTiles};
    return {split * kKTiles / Spec::kSplitK, (split + 1) * kKTiles / Spec::kSplitK};
  }
};

}  // namespace fpx
