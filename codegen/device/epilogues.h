// What becomes of an output's sums, once each has its scale and bias. An epilogue with two operands
// takes them from the same row of two consecutive segments. Shared by the CPU and the kernels,
// which each supply `exponential` and `reciprocal`.
#pragma once

#include "prelude.h"

namespace fpx {

FPX_INLINE float times_sigmoid(float value, float of) {
  return value * reciprocal(1 + exponential(-of));
}

struct Identity {
  static constexpr int kOperands = 1;
  FPX_INLINE static float apply(const float* sums) { return sums[0]; }
};

struct Silu {
  static constexpr int kOperands = 1;
  FPX_INLINE static float apply(const float* sums) { return times_sigmoid(sums[0], sums[0]); }
};

struct GeluTanh {
  static constexpr int kOperands = 1;
  FPX_INLINE static float apply(const float* sums) {
    const float x = sums[0];
    return times_sigmoid(x, x * (1.5957691216F + 0.0713548163F * x * x));
  }
};

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, good to 7.5e-8.
struct Gelu {
  static constexpr int kOperands = 1;
  FPX_INLINE static float apply(const float* sums) {
    constexpr float kNoTail = 16;
    const float size = as_float(smaller(as_bits(sums[0]) & 0x7FFFFFFFU, as_bits(kNoTail)));
    const float t = reciprocal(1 + 0.2316419F * size);
    const float series =
        t * (0.1274147959F +
             t * (-0.1422483683F + t * (0.7107068705F + t * (-0.7265760135F + t * 0.5307027142F))));
    return larger(sums[0], 0.F) - size * series * exponential(-0.5F * size * size);
  }
};

template <class Activation>
struct Glu {
  static constexpr int kOperands = 2;
  FPX_INLINE static float apply(const float* sums) { return Activation::apply(sums) * sums[1]; }
};

}  // namespace fpx
