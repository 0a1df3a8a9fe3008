// Rounds one token to 8-bit activations. A block holds the whole token, in runs of 16 values.
#pragma once

#include "codegen/device/common/rotation.h"
#include "codegen/device/common/rounding.h"
#include "codegen/device/gemm/block_reduce.h"
#include "codegen/device/weights/step_encoder.h"

namespace fpx {

template <class Spec>
struct TokenRounder {
  static constexpr int kRuns = ceil_div(Spec::kN, Spec::kThreads* kStepK);  // of a thread

  FPX_INLINE static int first_k(int run) {
    return (run * Spec::kThreads + thread_index()) * kStepK;
  }

  // Spare threads repeat the last run.
  FPX_INLINE static int held_k(int run) { return smaller(first_k(run), Spec::kN - kStepK); }

  // Each run starts at its held_k.
  FPX_INLINE static void round(float (&values)[kRuns][kStepK], u8* codes, float* scale_out) {
    u32 peak = 0;
    FPX_UNROLL
    for (auto& run : values) {
      if constexpr (is_rotated(Spec::rounded())) rotate(run);
      FPX_UNROLL
      for (const float value : run) peak = larger(peak, magnitude_bits(value));
    }
    const auto larger_bits = [](float a, float b)
                                 FPX_LAMBDA { return as_float(larger(as_bits(a), as_bits(b))); };
    const float scale = token_scale(
        Spec::rounded(), as_bits(reduce_block<Spec::kThreads>(as_float(peak), larger_bits)));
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
