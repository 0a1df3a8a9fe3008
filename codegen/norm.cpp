#include "codegen/norm.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>

namespace fpx {

int Norm::step_count() const {
  return static_cast<int>(std::ranges::find(steps, NormStep::none) - steps.begin());
}

Norm parse_norm(std::string_view words, bool keeps_values) {
  const auto refuse = [&] {
    throw std::invalid_argument(fmt::format(
        "a norm is layer or rms, and then up to {} of multiply, modulate and add, not {:?}",
        kMaxNormSteps, words));
  };
  const auto number_of = [&](const std::string& word, std::initializer_list<const char*> names) {
    const auto* const found = std::ranges::find(names, word);
    if (found == names.end()) refuse();
    return 1 + (found - names.begin());
  };
  Norm norm{.keeps_values = keeps_values};
  std::istringstream stream{std::string(words)};
  std::string word;
  if (stream >> word) norm.kind = static_cast<NormKind>(number_of(word, {"layer", "rms"}));
  for (NormStep& step : norm.steps) {
    if (stream >> word)
      step = static_cast<NormStep>(number_of(word, {"multiply", "modulate", "add"}));
  }
  if (stream >> word || (keeps_values && norm.kind == NormKind::none)) refuse();
  return norm;
}

std::string norm_members(const Norm& norm) {
  std::array<int, kMaxNormSteps> steps{};
  std::ranges::transform(norm.steps, steps.begin(), fmt::underlying<NormStep>);
  return fmt::format(R"(
  static constexpr NormKind kNorm{{{}}};
  static constexpr bool kKeepsValues = {};
  static constexpr int kNormSteps = {};
  FPX_INLINE static constexpr NormStep step(int index) {{
    constexpr u8 kKinds[] = {{{}}};
    return NormStep{{kKinds[index]}};
  }})",
                     static_cast<int>(norm.kind), norm.keeps_values, norm.step_count(),
                     fmt::join(steps, ","));
}

}  // namespace fpx
