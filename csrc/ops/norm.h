// A norm with its operands, as the ops take it.
#pragma once

#include <vector>

#include "codegen/norm.h"
#include "csrc/ops/tensor.h"

namespace fpx::ops {

struct NormCall {
  Norm norm;
  float epsilon;
  std::vector<Tensor> operands;  // one for each step. Each row serves an equal run of tokens
};

// `part` has the tokens' dtype and device.
void validate(const NormCall& call, const Tensor& part, i64 size_m, i64 width);

// `values` are dense floats on the CPU.
void normalize_on_cpu(const NormCall& call, const Tensor& values);

}  // namespace fpx::ops
