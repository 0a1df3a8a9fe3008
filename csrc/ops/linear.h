// fpx::linear: x * weight^T + bias.
#pragma once

#include <optional>

#include "csrc/ops/packed_weight.h"

namespace fpx::ops {

Tensor linear(Tensor x, const PackedWeight& weight, std::optional<Tensor> bias);

}  // namespace fpx::ops
