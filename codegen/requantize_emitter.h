// Writes the source of the kernel that rounds weights to the type of 8-bit activations.
#pragma once

#include "codegen/kernel_source.h"

namespace fpx {

// It has no segments, as one kernel serves every N. Throws std::invalid_argument if there is no
// such kernel.
Problem requantizing_problem(const Format& format, i64 size_k, InputType input);

// The size of its launch is the rows of the tallest weight, in whole tiles.
KernelSource emit_requantize(const Problem& problem, const Target& target);

}  // namespace fpx
