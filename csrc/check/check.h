// Runs a kernel once on synthetic data, and compares what it wrote with the CPU's result.
#pragma once

#include <string>

#include "csrc/runtime/caller.h"

namespace fpx {

// Part of a verdict's key. Raise it when a change here could turn one.
constexpr int kCheckVersion = 4;

// What is wrong with the kernel's outputs. Empty if nothing is.
std::string find_fault(const KernelSource& source, const LoadedKernel& kernel, const Driver& driver,
                       const Caller& caller);

}  // namespace fpx
