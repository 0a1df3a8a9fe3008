// A norm and its steps, on one token in float32.
#pragma once

#include <cmath>
#include <numeric>
#include <span>

#include "codegen/device/common/norms.h"

namespace fpx::cpu {

inline void normalize(NormKind kind, float epsilon, std::span<float> token) {
  const auto count = static_cast<double>(token.size());
  const double center =
      kind == NormKind::layer ? std::accumulate(token.begin(), token.end(), 0.0) / count : 0;
  double squares = 0;
  for (const float value : token) squares += (value - center) * (value - center);
  const double factor = 1 / std::sqrt(squares / count + epsilon);
  for (float& value : token) value = static_cast<float>((value - center) * factor);
}

inline void apply_step(NormStep step, const float* operand, std::span<float> token) {
  for (float& value : token) value = fpx::apply_step(step, value, *operand++);
}

}  // namespace fpx::cpu
