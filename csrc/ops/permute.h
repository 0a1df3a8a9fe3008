// Moves a matrix's columns to or from the order of a permuted weight.
#pragma once

#include "csrc/ops/tensor.h"

namespace fpx::ops {

enum class Direction : std::uint8_t { to_stored_order, from_stored_order };

// `order` is the last row of that weight's tiles. The result is dense.
Tensor permute_columns(Tensor x, const Tensor& order, Direction direction);

}  // namespace fpx::ops
