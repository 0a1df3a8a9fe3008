// fpx::linear: x * weight^T + bias.
#pragma once

#include <optional>

#include "csrc/ops/weight.h"

namespace fpx::ops {

Tensor linear(Tensor x, const Weight& weight, std::optional<Tensor> bias);

}  // namespace fpx::ops
