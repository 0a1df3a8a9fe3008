// fpx.requantize
#pragma once

#include <span>
#include <vector>

#include "csrc/ops/weight.h"

namespace fpx::ops {

// The codes of each weight in format_of(input), and then the scales of each. The weights are in our
// layout, and have one format and one K.
std::vector<Tensor> requantize(std::span<const Weight> weights, InputType input);

}  // namespace fpx::ops
