// The plans of a mixture of experts: a sort if the blocks need one, a grouped kernel, and the sum
// over each token's slots if the problem has one.
#pragma once

#include <vector>

#include "codegen/device/common/routing.h"
#include "codegen/plan.h"

namespace fpx {

// The M that chooses the plan: about as many pairs as a busy expert gets, or 1 if a sort would not
// pay. The real counts stay on the device.
i64 experts_m(i64 tokens, i64 slots, i64 experts);

// The default first. In the last, the host reads the routing and runs one linear for each expert.
std::vector<PlanSource> experts_plans(const Problem& problem, const Target& target, i64 size_m);

// `all` is the weight and the bias of all experts, and the output. A GLU's second half follows its
// first.
inline void place_segments(const Problem& problem, Segment all, ExpertsArguments<2>& arguments) {
  arguments.linear.segment[0] = all;
  if (problem.segments.size() == 1) return;
  const i64 rows = problem.segments[0].size_n;
  all.weight.codes += tile_count(rows, problem.size_k) * problem.format->layout.tile_bytes();
  all.weight.scales = static_cast<const float*>(all.weight.scales) + rows;
  if (all.bias != nullptr)
    all.bias = static_cast<const u8*>(all.bias) + rows * problem.input_bytes();
  arguments.linear.segment[1] = all;
}

}  // namespace fpx
