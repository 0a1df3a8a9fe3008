// Split-K across blocks, for a problem with too few output tiles to fill the GPU.
//
// The kernel is launched twice with one grid. First each of a tile's Spec::kSplitK blocks stores
// the float32 sums of its part of K. Then the same blocks share out the tile's tokens, add those
// partial sums in a fixed order, and apply the epilogue. So there is no atomic, no block waits for
// another, and the scratch memory needs no clearing.
//
// This is the small-M kernel's grid. kernels/tiled/work.h has the tiled kernel's.
#pragma once

#include "codegen/device/common/arguments.h"

namespace fpx {

template <class Spec, int kBlockN>
struct SplitK {
  static constexpr int kOperands = Spec::Epilogue::kOperands;
  static constexpr int kSplitItems = kOperands * kBlockN;
  static constexpr i64 kTokenItems = i64{Spec::kNBlocks} * Spec::kSplitK * kSplitItems;

  template <int kCount>
  struct alignas(smaller(4 * kCount, 16)) Sums {
    float of[kCount];
  };

  // A strip of Spec::kRasterN blocks along N covers all of M, and its splits follow along y.
  const int index = block_y() % Spec::kSplitK;
  const int n_block = block_y() / Spec::kSplitK * Spec::kRasterN + block_x() % Spec::kRasterN;
  const int m_block = block_x() / Spec::kRasterN;
  float* const partials;  // [M, kNBlocks, kSplitK, kOperands, kBlockN]

  FPX_INLINE explicit SplitK(float* scratch) : partials(scratch) {}

  // `token` and `row` count from the block's first.
  template <int kCount>
  FPX_INLINE Sums<kCount>& partial(int token, int split, int operand, int row) const {
    const i64 first = (i64{m_block} * Spec::kBlockM + token) * kTokenItems +
                      (n_block * Spec::kSplitK + split) * kSplitItems;
    return *reinterpret_cast<Sums<kCount>*>(partials + first + operand * kBlockN + row);
  }

  template <int kCount>
  FPX_INLINE Sums<kCount> total(int token, int operand, int row) const {
    Sums<kCount> sums = partial<kCount>(token, 0, operand, row);
    FPX_UNROLL
    for (int split = 1; split < Spec::kSplitK; ++split) {
      const Sums<kCount> next = partial<kCount>(token, split, operand, row);
      FPX_UNROLL
      for (int i = 0; i < kCount; ++i) sums.of[i] += next.of[i];
    }
    return sums;
  }
};

}  // namespace fpx
