// Checks of rounding to 8-bit activations.
#pragma once

#include <functional>
#include <string>

#include "csrc/check/comparison.h"

namespace fpx {

// Of rows of `width` codes on the GPU. exact(token, k) is the value before it was rounded.
std::string compare_rounded(InputType type, const Trial& trial, const void* codes,
                            const float* scales, i64 tokens, i64 width,
                            const std::function<Expected(i64, i64)>& exact);

std::string check_round_tokens(const Problem& problem, Trial& trial, Random& random);

}  // namespace fpx
