// The checks of the kernels of a mixture of experts. Each returns a fault, or nothing.
#pragma once

#include <string>

#include "csrc/check/synthetic.h"

namespace fpx {

std::string check_grouped(const KernelSource& source, Trial& trial, Random& random);
std::string check_sort(Trial& trial, Random& random);
std::string check_sum(const Problem& problem, Trial& trial, Random& random);

}  // namespace fpx
