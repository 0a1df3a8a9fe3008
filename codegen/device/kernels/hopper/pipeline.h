// The multistage pipeline in shared memory, and one thread's position in it. A stage holds one TMA
// box of activations, with a full and an empty mbarrier. A K tile's weights share the barriers of
// its first box.
#pragma once

#include "codegen/device/weights/shared_tile.h"

namespace fpx {

template <class Spec, int kBlockTiles>
struct Pipeline {
  static constexpr int kBytes = Spec::kBlockM * kBoxBytes;
  static constexpr int kAlignment = 8 * kBoxBytes;  // the swizzle's period
  static constexpr int kTileBoxes = sizeof(typename Spec::Input);
  static constexpr int kWeightBytes = kBlockTiles * SharedTile<Spec>::kBytes / kTileBoxes;
  static_assert(Spec::kStages % kTileBoxes == 0);

  const u32 start = (u32(__cvta_generic_to_shared(shared_memory())) + kAlignment - 1) & -kAlignment;
  u32 stage = 0;
  u32 phase = 0;

  FPX_INLINE u32 box(int index) const { return start + (stage + index) * kBytes; }
  FPX_INLINE u32 weights(int tile) const {
    return start + Spec::kStages * kBytes + stage * kWeightBytes + tile * SharedTile<Spec>::kBytes;
  }
  FPX_INLINE Barrier full(u32 index) const {
    return {start + Spec::kStages * (kBytes + kWeightBytes) + 16 * index};
  }
  FPX_INLINE Barrier empty(u32 index) const { return {full(index).address + 8}; }
  FPX_INLINE Barrier spare_barrier() const { return full(Spec::kStages); }
  FPX_INLINE u32 end() const { return full(Spec::kStages + 1).address; }
  FPX_INLINE u32 previous_stage() const { return (stage == 0 ? Spec::kStages : stage) - 1; }

  FPX_INLINE void init_barriers() const {
    if (thread_index() >= Spec::kStages) return;
    full(thread_index()).init(thread_index() % kTileBoxes == 0 ? 1 + kWarpgroupThreads : 1);
    empty(thread_index()).init(Spec::kWaves);
    fence_async_proxy();
  }

  // To the next tile of K.
  FPX_INLINE void advance() {
    stage += kTileBoxes;
    if (stage < Spec::kStages) return;
    stage = 0;
    phase ^= 1;
  }
};

}  // namespace fpx
