// Combines one value of each thread of a block, in a fixed order, through the first bytes of its
// shared memory.
#pragma once

#include "codegen/device/common/prelude.h"

namespace fpx {

template <int kThreads, class Combine>
FPX_INLINE float reduce_block(float value, Combine combine) {
  const int lane = thread_index() % kLanes;
  FPX_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, shuffle(value, lane ^ distance));
  }
  float* const of_wave = reinterpret_cast<float*>(shared_memory());
  if (lane == 0) of_wave[thread_index() / kLanes] = value;
  sync_block();
  value = of_wave[0];
  FPX_UNROLL
  for (int wave = 1; wave < kThreads / kLanes; ++wave) value = combine(value, of_wave[wave]);
  sync_block();
  return value;
}

template <int kThreads>
FPX_INLINE float sum_block(float value) {
  return reduce_block<kThreads>(value, [](float a, float b) FPX_LAMBDA { return a + b; });
}

}  // namespace fpx
