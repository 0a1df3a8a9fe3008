// The norms, and the steps that may follow one. The host and the kernels share this file.
#pragma once

#include "codegen/device/common/prelude.h"

namespace fpx {

enum class NormKind : u8 { none, layer, rms };

// A norm's own weight and bias are steps, and so are adaLN's scale and shift.
enum class NormStep : u8 { none, multiply, modulate, add };
constexpr int kMaxNormSteps = 4;
constexpr int kMaxInputNormSteps = 2;  // inside a linear's kernel

template <class Number>
FPX_INLINE Number apply_step(NormStep step, Number value, Number operand) {
  if (step == NormStep::add) return value + operand;
  return value * (step == NormStep::modulate ? 1 + operand : operand);
}

}  // namespace fpx
