// An embedding on the CPU, in float32.
#pragma once

#include "csrc/cpu/weight.h"

namespace fpx::cpu {

// Writes the K values of one row of a weight in our layout.
void dequantize_row(const Weight& weight, i64 row, float* out);

}  // namespace fpx::cpu
