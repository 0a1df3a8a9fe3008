// Finds the fastest of some plans, as they would run in a model: on weights that no cache holds,
// with activations that one does, and with the host ahead of the GPU.
#pragma once

#include <vector>

#include "csrc/runtime/caller.h"

namespace fpx {

// The first plan is the default. Returns null, with a warning, if they could not all be timed.
const LoadedPlan* fastest(const std::vector<LoadedPlan>& plans, const Family& family,
                          const Driver& driver, const Caller& caller);

}  // namespace fpx
