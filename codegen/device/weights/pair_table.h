// A table format's 256 pairs of values, in shared memory. A lookup there takes two instructions for
// a pair, where registers take six, which on Hopper is slower than the weights arrive. Each lane
// has its own copy in its own bank, so no lookup has a conflict.
#pragma once

#include "codegen/device/arch/nvidia/nvidia.h"
#include "codegen/device/weights/table_decoder.h"

namespace fpx {

template <class Spec>
struct PairTable {
  static constexpr int kPairs = kTableSize * kTableSize;
  static constexpr int kPairVectors = kLanes / 4;

  FPX_INLINE static Words<4>* vectors() {
    __shared__ Words<4> copies[kPairs * kPairVectors];
    return copies;
  }

  // A block barrier must follow.
  FPX_INLINE static void fill() {
    for (u32 index = thread_index(); index < kPairs; index += Spec::kThreads) {
      const u32 pair = table_pair<typename Spec::Value, Spec::layout().element.table, 0>(
          index % kTableSize | index / kTableSize << 16);
      FPX_UNROLL
      for (int i = 0; i < kPairVectors; ++i) {
        vectors()[index * kPairVectors + (index + i) % kPairVectors] = {{pair, pair, pair, pair}};
      }
    }
  }

  // With the fewest tokens and cheap scales, shared memory is the limit, so registers take half.
  FPX_INLINE static constexpr bool serves(int low_bit) {
    return low_bit != 0 || Spec::kBlockM > 2 || Spec::layout().has_records();
  }

  // As table_pair. Each code lies in a high nibble, so it counts 16 times in the dot product.
  template <int kHalf, int kLowBit>
  FPX_INLINE static u32 look_up(u32 quad) {
    constexpr u32 kStride = 4 * kLanes / 16;
    constexpr u32 kStrides = (kStride | kStride * kTableSize << 16) << 8 * kHalf;
    const u32 own = __cvta_generic_to_shared(vectors()) + u32(thread_index()) % kLanes * 4;
    const u32 address = __dp4a(quad << (4 - kLowBit) & 0xF0F0F0F0U, kStrides, own);
    return *static_cast<const u32*>(__cvta_shared_to_generic(address));
  }
};

}  // namespace fpx
