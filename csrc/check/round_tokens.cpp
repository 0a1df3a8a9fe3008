#include "csrc/check/round_tokens.h"

#include <numeric>

#include "codegen/device/common/rotation.h"

namespace fpx {
namespace {

constexpr i64 kRoundedTokens = 6;
constexpr i64 kRunTokens = 2;  // that share a row of a norm's operand
constexpr float kEpsilon = 0.25F;

// Uploads its operands, and applies it to the values.
void normalize(const Problem& problem, std::vector<double>& values, RoundTokensArguments& arguments,
               Trial& trial, Random& random) {
  const Norm& norm = problem.norm;
  const i64 width = problem.output_width(0);
  const auto count = static_cast<double>(width);
  arguments.epsilon_bits = as_bits(kEpsilon);
  for (i64 token = 0; token < kRoundedTokens; ++token) {
    const std::span row(&values[token * width], width);
    const double center =
        norm.kind == NormKind::layer ? std::accumulate(row.begin(), row.end(), 0.0) / count : 0;
    for (double& value : row) value -= center;
    const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    for (double& value : row) value /= std::sqrt(squares / count + kEpsilon);
  }
  for (int step = 0; step < norm.step_count(); ++step) {
    const std::vector<float> rows = random_values(values.size() / kRunTokens, random);
    arguments.operands[step] = {trial.input(to_bytes(rows, problem.dtype)), width, kRunTokens};
    for (i64 i = 0; i < std::ssize(values); ++i) {
      const double operand = rows[i / width / kRunTokens * width + i % width];
      values[i] = apply_step(norm.steps[step], values[i], operand);
    }
  }
}

}  // namespace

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
  const i64 width = problem.output_width(0);
  std::vector<float> values = random_values(kRoundedTokens * width, random);
  // Each token's peak is in another place, from the first to the last.
  for (i64 token = 0; token < kRoundedTokens; ++token) {
    values[token * width + token * (width - 1) / (kRoundedTokens - 1)] *= 8;
  }
  // So that a token has a mean.
  for (std::size_t i = 0; i < values.size(); i += 2) values[i] = std::abs(values[i]);
  const u8* const tokens = trial.input(to_bytes(values, problem.dtype));
  RoundTokensArguments arguments{
      trial.output(values.size()),
      reinterpret_cast<float*>(trial.output(kRoundedTokens * sizeof(float))),
      kRoundedTokens,
      {}};
  for (std::size_t i = 0; i < problem.segments.size(); ++i) {
    arguments.parts[i] = {tokens + problem.first_column(i) * info(problem.dtype).bytes, width};
  }
  std::vector<double> exact(values.begin(), values.end());
  const bool normalizes = problem.norm.kind != NormKind::none;
  if (normalizes) normalize(problem, exact, arguments, trial, random);
  const std::size_t bytes = values.size() * info(problem.dtype).bytes;
  if (problem.norm.keeps_values) arguments.values = trial.output(bytes);
  if (!trial.launch(kRoundedTokens * width, &arguments)) return kOverrun;

  const auto expected = [&](i64 token, i64 k) {
    const double value = exact[token * width + k];
    return Expected{value, normalizes ? 0x1p-18 * (std::abs(value) + 16) : 0};
  };
  if (problem.norm.keeps_values) {
    const std::vector<u8> kept = trial.read<u8>(arguments.values, bytes);
    Comparison comparison;
    for (i64 i = 0; i < std::ssize(values); ++i) {
      comparison.add(value_at(problem.dtype, kept.data(), i),
                     rounded(expected(i / width, i % width), problem.dtype), i / width, i % width);
    }
    if (!comparison.fault().empty()) return comparison.fault();
  }
  return compare_rounded(problem.output, trial, arguments.codes, arguments.scales, kRoundedTokens,
                         width, expected);
}

}  // namespace fpx
