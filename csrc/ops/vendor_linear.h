// Runs a plan that dequantizes for the vendor's GEMM.
#pragma once

#include <span>

#include "csrc/ops/linear_call.h"

namespace fpx::ops {

// Returns false if torch refuses an 8-bit GEMM. The outputs are then unfinished.
[[nodiscard]] bool run_vendor_plan(const LoadedPlan& plan, const LinearCall& call,
                                   const Problem& problem, std::span<const Tensor> outputs,
                                   const TorchCaller& caller);

}  // namespace fpx::ops
