// A ring of boxes of activations in shared memory, as one of its users goes around it.
#pragma once

#include "hopper.h"

namespace fpx {

template <class Spec>
struct BoxRing {
  static constexpr int kBytes = Spec::kTokens * kBoxBytes;
  static constexpr int kAlignment = 8 * kBoxBytes;  // the swizzle's period

  const u32 start = (u32(__cvta_generic_to_shared(shared_memory())) + kAlignment - 1) & -kAlignment;
  u32 slot = 0;
  u32 parity = 0;

  FPX_INLINE u32 box() const { return start + slot * kBytes; }
  FPX_INLINE Barrier filled(u32 index) const {
    return {start + Spec::kStages * kBytes + 16 * index};
  }
  FPX_INLINE Barrier emptied(u32 index) const { return {filled(index).address + 8}; }
  FPX_INLINE u32 end() const { return filled(Spec::kStages).address; }
  FPX_INLINE u32 previous_slot() const { return (slot == 0 ? Spec::kStages : slot) - 1; }

  FPX_INLINE void start_barriers() const {
    if (thread_index() >= Spec::kStages) return;
    filled(thread_index()).start(1);
    emptied(thread_index()).start(Spec::kWaves);
    publish_barriers();
  }

  FPX_INLINE void advance() {
    if (++slot < Spec::kStages) return;
    slot = 0;
    parity ^= 1;
  }
};

}  // namespace fpx
