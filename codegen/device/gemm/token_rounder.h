// Rounds one token to 8-bit activations. A block holds the whole token, in runs of 16 values.
#pragma once

#include "codegen/device/common/rotation.h"
#include "codegen/device/common/rounding.h"
#include "codegen/device/weights/step_encoder.h"

namespace fpx {

template <class Spec>
struct TokenRounder {
  static constexpr int kRuns = ceil_div(Spec::kN, Spec::kThreads* kStepK);  // of a thread

  FPX_INLINE static int first_k(int run) {
    return (run * Spec::kThreads + thread_index()) * kStepK;
  }

  FPX_INLINE static u32 largest_in_block(u32 bits) {
    const int lane = thread_index() % kLanes;
    FPX_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      bits = larger(bits, as_bits(shuffle(as_float(bits), lane ^ distance)));
    }
    u32* const of_wave = reinterpret_cast<u32*>(shared_memory());
    if (lane == 0) of_wave[thread_index() / kLanes] = bits;
    sync_block();
    FPX_UNROLL
    for (int wave = 0; wave < Spec::kThreads / kLanes; ++wave) bits = larger(bits, of_wave[wave]);
    sync_block();
    return bits;
  }

  // load(k, values) gives the run that starts at k. Spare threads repeat the last run.
  template <class Load>
  FPX_INLINE static void round(Load load, u8* codes, float* scale_out) {
    float values[kRuns][kStepK];
    u32 peak = 0;
    FPX_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      load(smaller(first_k(run), Spec::kN - kStepK), values[run]);
      if constexpr (is_rotated(Spec::rounded())) rotate(values[run]);
    }
    FPX_UNROLL
    for (int i = 0; i < kRuns * kStepK; ++i) {
      peak = larger(peak, magnitude_bits(values[i / kStepK][i % kStepK]));
    }
    const float scale = token_scale(Spec::rounded(), largest_in_block(peak));
    const float inverse = reciprocal(scale);
    if (thread_index() == 0) *scale_out = scale;
    FPX_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      if (first_k(run) < Spec::kN)
        store_words(codes + first_k(run), encode_step(Spec::rounded(), values[run], inverse));
    }
  }
};

}  // namespace fpx
