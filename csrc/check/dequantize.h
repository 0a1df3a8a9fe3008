// The check of the dequantize kernels.
#pragma once

#include <string>

#include "csrc/check/synthetic.h"

namespace fpx {

std::string check_dequantize(const Problem& problem, Trial& trial, Random& random);

}  // namespace fpx
