// fpx::embedding.
#pragma once

#include "csrc/ops/weight.h"

namespace fpx::ops {

// The weight's rows at these indices, as [..., K]. An index out of range throws on the CPU. On a
// GPU it stops the kernel, and torch raises at its next synchronization, as for its own embedding.
Tensor embedding(Tensor indices, const Weight& weight, Dtype dtype);

}  // namespace fpx::ops
