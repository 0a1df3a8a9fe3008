// The main loop for any GPU and any K. The activations pass through registers into two buffers.
#pragma once

#include "codegen/device/gemm/x_loader.h"
#include "codegen/device/kernels/tiled/register_weights.h"

namespace fpx {

template <class Spec>
struct RegisterLoop {
  using SharedX = XLayout<Spec::kBlockM, Spec::kStageSteps>;
  using Accumulator = WaveAccumulator<Spec>;
  static constexpr int kParts = kTileParts<Spec>;
  static_assert(Spec::kBufferBytes >= SharedX::kBytes);

  const TiledBlock<Spec>& block;
  const KTiles k_tiles;
  XLoader<Spec, SharedX, Spec::kThreads, Spec::kK % kTileK == 0> x_loader;
  RegisterWeights<Spec> next_weights;

  FPX_INLINE RegisterLoop(const LinearArguments<Spec::kSegments>& args, const TiledBlock<Spec>& own,
                          KTiles range)
      : block(own), k_tiles(range), x_loader(args, own, thread_index()), next_weights(own) {}

  FPX_INLINE static u8* buffer(int index) {
    return shared_memory() + (index & 1) * Spec::kBufferBytes;
  }

  FPX_INLINE int span(int k_tile, int part) const {
    return block.staggered(k_tiles.clamped(k_tile + part / kParts)) * kParts + part % kParts;
  }

  FPX_INLINE void run_tile(int k_tile, Accumulator& acc) {
    UnpackedTile<Spec> weights[Accumulator::kTiles];
    next_weights.unpack(weights);
    static_for<kParts>([&](auto index) {
      constexpr int kPart = decltype(index)::value;
      const int current = k_tile * kParts + kPart;
      const int next = span(k_tile, kPart + 1);
      x_loader.load(next);
      // By the tile's last part, the earlier steps have freed their registers.
      if constexpr (kPart == kParts - 1) next_weights.start(k_tiles.clamped(k_tile + 1));
      if constexpr (kBarrierKeepsLoadsInFlight) sync_block();
      schedule_barrier();
      acc.template add<SharedX, kPart>(weights, buffer(current), thread_index() % kLanes);
      x_loader.store(buffer(current + 1), next);
      if constexpr (!kBarrierKeepsLoadsInFlight) sync_block();
    });
  }

  FPX_INLINE void run(Accumulator& acc) {
    x_loader.load(span(k_tiles.first, 0));
    next_weights.start(k_tiles.first);
    x_loader.store(buffer(k_tiles.first * kParts), span(k_tiles.first, 0));
    if constexpr (!kBarrierKeepsLoadsInFlight) sync_block();
    _Pragma("unroll 1") for (int tile = k_tiles.first; tile < k_tiles.end; ++tile) {
      run_tile(tile, acc);
    }
    if constexpr (kBarrierKeepsLoadsInFlight) sync_block();
  }
};

}  // namespace fpx
