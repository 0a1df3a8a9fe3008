// A wave's weights of the next K tile, loaded straight into registers. shared_weights.h has the
// same interface.
#pragma once

#include "codegen/device/gemm/wave_accumulator.h"
#include "codegen/device/kernels/tiled/work.h"

namespace fpx {

template <class Spec>
struct RegisterWeights {
  static constexpr int kTiles = WaveAccumulator<Spec>::kTiles;
  static constexpr int kTilesAhead = 1;

  const TiledBlock<Spec>& block;
  const int lane = thread_index() % kLanes;
  const int first_row = wave_uniform(thread_index() / kLanes) * Spec::kNTiles * kTileN;
  PackedTile<Spec> next[kTiles];

  FPX_INLINE explicit RegisterWeights(const TiledBlock<Spec>& own) : block(own) {}

  FPX_INLINE void start(int k_tile) {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      next[tile].template load<Reuse::some>(
          block.tile_coord(first_row, tile, block.staggered(k_tile)), lane);
    }
  }

  FPX_INLINE void receive() {}

  FPX_INLINE void unpack(UnpackedTile<Spec> (&weights)[kTiles]) const {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) weights[tile].unpack(next[tile]);
  }
};

}  // namespace fpx
