// The check of the kernel that rounds weights to the type of 8-bit activations.
#pragma once

#include <string>

#include "csrc/check/synthetic.h"

namespace fpx {

std::string check_requantize(const Problem& problem, Trial& trial, Random& random);

}  // namespace fpx
