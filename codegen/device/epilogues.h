// What becomes of an output's sums, once each has its scale and bias. An epilogue with two operands
// takes them from the same row of two consecutive segments.
#pragma once

#include "prelude.h"

namespace fpx {

struct Identity {
  static constexpr int kOperands = 1;
  FPX_INLINE static float apply(const float (&sums)[1]) { return sums[0]; }
};

struct SwiGlu {
  static constexpr int kOperands = 2;
  FPX_INLINE static float apply(const float (&sums)[2]) {
    return sums[0] / (1 + exponential(-sums[0])) * sums[1];
  }
};

}  // namespace fpx
