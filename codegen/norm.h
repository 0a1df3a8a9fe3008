// A norm that is computed as its tokens are rounded to 8 bits, or multiplied by a weight.
#pragma once

#include <array>
#include <compare>
#include <string>
#include <string_view>

#include "codegen/device/common/norms.h"

namespace fpx {

struct Norm {
  NormKind kind = NormKind::none;
  std::array<NormStep, kMaxNormSteps> steps{};  // that follow it, each with an operand
  bool keeps_values = false;                    // whether they are also stored unrounded

  explicit operator bool() const { return kind != NormKind::none; }
  int step_count() const;
  auto operator<=>(const Norm&) const = default;
};

// From words such as "layer modulate add", or from none. It throws std::invalid_argument.
Norm parse_norm(std::string_view words, bool keeps_values);

// The members of a kernel's Spec that describe it.
std::string norm_members(const Norm& norm);

}  // namespace fpx
