// Rounds tokens to 8-bit activations, with one scale for each.
#pragma once

#include <vector>

#include "codegen/input.h"
#include "csrc/ops/norm.h"

namespace fpx::ops {

// The codes and the scales of the parts, joined along their last dimension, and then any values
// that the norm keeps.
std::vector<Tensor> round_tokens(std::vector<Tensor> parts, InputType type, NormCall norm);

// `values` are dense floats on the CPU, which it may overwrite. The outputs may be anywhere.
void round_on_cpu(const Tensor& values, InputType type, const Tensor& out,
                  const Tensor& out_scales);

}  // namespace fpx::ops
