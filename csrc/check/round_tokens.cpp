#include "csrc/check/round_tokens.h"

#include "codegen/device/common/rotation.h"

namespace fpx {

std::string compare_rounded(InputType type, const Trial& trial, const void* codes,
                            const float* scales, i64 tokens, i64 width,
                            const std::function<Expected(i64, i64)>& exact) {
  const Element element = info(type).element;
  const std::vector<u8> bytes = trial.read<u8>(codes, tokens * width);
  const std::vector<float> factors = trial.read<float>(scales, tokens);
  Comparison comparison;
  for (i64 token = 0; token < tokens; ++token) {
    const double scale = factors[token];
    std::vector<double> values(width);
    std::vector<double> allowances(width);
    for (i64 k = 0; k < width; ++k) {
      const Expected each = exact(token, k);
      values[k] = each.value;
      allowances[k] = each.allowance;
    }
    if (is_rotated(element)) {
      rotate_steps(values.data(), width);
      std::ranges::fill(allowances, std::ranges::max(allowances));
    }
    double peak = 0;
    for (i64 k = 0; k < width; ++k) {
      const double code = decode_code(element, bytes[place_of_byte(token * width + k)]);
      const double rounding = 1.001 * half_step(element, code) * scale;
      comparison.add(code * scale, {values[k], allowances[k] + rounding}, token, k);
      peak = std::max(peak, std::abs(code));
    }
    comparison.add(peak, {largest_value(element), 0}, token, width);
  }
  return comparison.fault();
}

std::string check_round_tokens(const Problem& problem, Trial& trial, Random& random) {
  constexpr i64 kTokens = 5;
  const i64 width = problem.output_width(0);
  std::vector<float> values = random_values(kTokens * width, random);
  // Each token's peak is in another place, from the first to the last.
  for (i64 token = 0; token < kTokens; ++token) {
    values[token * width + token * (width - 1) / (kTokens - 1)] *= 8;
  }
  const u8* const tokens = trial.input(to_bytes(values, problem.dtype));
  RoundTokensArguments arguments{trial.output(values.size()),
                                 reinterpret_cast<float*>(trial.output(kTokens * sizeof(float))),
                                 kTokens,
                                 {}};
  for (std::size_t i = 0; i < problem.segments.size(); ++i) {
    arguments.parts[i] = {tokens + problem.first_column(i) * info(problem.dtype).bytes, width};
  }
  if (!trial.launch(kTokens * width, &arguments)) return kOverrun;
  return compare_rounded(problem.output, trial, arguments.codes, arguments.scales, kTokens, width,
                         [&](i64 token, i64 k) { return Expected{values[token * width + k], 0}; });
}

}  // namespace fpx
