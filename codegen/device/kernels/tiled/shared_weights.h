// A wave's weights of the next K tiles, on their way through its own ring in shared memory. An
// NVIDIA lane has too few registers to hide the latency of memory.
#pragma once

#include "codegen/device/gemm/wave_accumulator.h"
#include "codegen/device/kernels/tiled/work.h"
#include "codegen/device/weights/shared_tile.h"

namespace fpx {

template <class Spec>
struct SharedWeights {
  using Tile = SharedTile<Spec>;
  static constexpr int kTiles = WaveAccumulator<Spec>::kTiles;
  // Copies complete in order, so the weights go no less far ahead than the activations.
  static constexpr int kTilesAhead = ceil_div(Spec::kCopyStages - 1, kTileParts<Spec>);
  static constexpr u32 kSlotBytes = kTiles * Tile::kBytes;

  const TiledBlock<Spec>& block;
  const u32 lane = thread_index() % kLanes;
  const u32 wave = thread_index() / kLanes;
  const u32 ring = __cvta_generic_to_shared(shared_memory()) +
                   Spec::kCopyStages * Spec::kBufferBytes + wave * kTilesAhead * kSlotBytes;
  u32 started = 0;
  const u8* rows[kTiles];  // the lane's first bytes of each row of tiles
  PackedTile<Spec> next[kTiles];

  FPX_INLINE explicit SharedWeights(const TiledBlock<Spec>& own) : block(own) {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const TileCoord first = block.tile_coord(wave * Spec::kNTiles * kTileN, tile, 0);
      rows[tile] = PackedTile<Spec>::address(first).plus(16 * lane);
    }
  }

  // It is received, and then filled again.
  FPX_INLINE u32 oldest_slot() const { return ring + started % kTilesAhead * kSlotBytes; }

  FPX_INLINE void start(int k_tile) {
    const u32 offset = block.staggered(k_tile) * Tile::kUsedBytes;
    sync_wave();
    static_for<kTiles>([&](auto tile) {
      constexpr int kTile = decltype(tile)::value;
      Tile::template start_copy<kTile * Tile::kBytes>(oldest_slot(), rows[kTile] + offset, lane);
    });
    ++started;
  }

  // After the wait for the oldest tiles, and a barrier.
  FPX_INLINE void receive() {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      next[tile] = Tile::read(oldest_slot() + tile * Tile::kBytes, lane);
    }
  }

  FPX_INLINE void unpack(UnpackedTile<Spec> (&weights)[kTiles]) const {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) weights[tile].unpack_shuffled(next[tile]);
  }
};

}  // namespace fpx
