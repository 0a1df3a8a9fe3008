// Rounds a weight to the type of 8-bit activations, on the CPU.
#pragma once

#include "codegen/device/common/requantizing.h"
#include "codegen/problem.h"

namespace fpx::cpu {

// Those rows of tiles, for a requantizing_problem.
void requantize(const Problem& problem, const WeightToRequantize& weight, i64 first_n_tile,
                i64 end_n_tile);

}  // namespace fpx::cpu
