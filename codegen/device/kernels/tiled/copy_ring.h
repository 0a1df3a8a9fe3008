// The operands of a main loop that copies asynchronously. The activations fill a ring of
// Spec::kCopyStages buffers, of which one is read while the copies to the others are in flight.
#pragma once

#include "codegen/device/gemm/x_copier.h"
#include "codegen/device/kernels/tiled/work.h"

namespace fpx {

template <class Spec>
struct CopyRing {
  using SharedX = XLayout<Spec::kBlockM, Spec::kStageSteps, Mma::kCopyBytes == 16>;
  using Copier = XCopier<Spec, SharedX>;
  using Weights = typename Spec::Weights;
  static constexpr int kStages = Spec::kCopyStages;
  static constexpr int kParts = kTileParts<Spec>;
  static_assert(kStages >= 2 && Spec::kBufferBytes >= SharedX::kBytes);

  const TiledBlock<Spec>& block;
  const KTiles k_tiles;
  Copier copier;
  Weights weights;
  u32 stage = kStages - 1;  // that is being read. The first advance() makes it 0

  FPX_INLINE CopyRing(const LinearArguments<Spec::kSegments>& args, const TiledBlock<Spec>& own,
                      KTiles range)
      : block(own), k_tiles(range), copier(args, own), weights(own) {}

  FPX_INLINE u8* buffer(u32 ahead) const {
    return shared_memory() + (stage + ahead) % kStages * Spec::kBufferBytes;
  }

  // kPart counts from the start of `k_tile`, and may lie in a later one.
  template <int kPart>
  FPX_INLINE void start_activations(u8* to, int k_tile) {
    copier.template start<kPart % kParts, kParts>(
        to, block.staggered(k_tiles.clamped(k_tile + kPart / kParts)));
  }

  // Fills all buffers but one, and waits for the first.
  FPX_INLINE void fill() {
    static_for<kStages - 1>([&](auto stage) {
      constexpr int kStage = decltype(stage)::value;
      if constexpr (kStage % kParts == 0 && kStage / kParts < Weights::kTilesAhead) {
        weights.start(k_tiles.clamped(k_tiles.first + kStage / kParts));
      }
      start_activations<kStage>(buffer(kStage + 1), k_tiles.first);
      Mma::commit_copies();
    });
    advance();
  }

  // At the start of a stage, for the buffer that the last one has freed.
  template <int kPart>
  FPX_INLINE void refill(int k_tile) {
    if constexpr (kPart == 0) weights.start(k_tiles.clamped(k_tile + Weights::kTilesAhead));
    start_activations<kPart + kStages - 1>(buffer(kStages - 1), k_tile);
    Mma::commit_copies();
  }

  // Once the wave has issued its last read of a buffer, this goes on to the next.
  FPX_INLINE void advance() {
    Mma::template wait_for_copies<kStages - 2, Copier::kCopies>();
    Mma::sync_block_copying();
    ++stage;
  }

  FPX_INLINE Mma::XFragment fragment(int index) const {
    constexpr int kMTiles = Spec::kBlockM / Mma::kM;
    return SharedX::template load<true>(buffer(0), index % kMTiles, index / kMTiles,
                                        thread_index() % kLanes);
  }

  FPX_INLINE static void drain() {
    Mma::template wait_for_copies<0, Copier::kCopies>();
    Mma::sync_block_copying();
  }
};

}  // namespace fpx
