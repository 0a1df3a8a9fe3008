// The check of the gather kernel.
#pragma once

#include "csrc/check/synthetic.h"

namespace fpx {

std::string check_gather(const Problem& problem, Trial& trial, Random& random);

}  // namespace fpx
