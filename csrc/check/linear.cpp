#include "csrc/check/linear.h"

#include "codegen/plain_emitter.h"
#include "csrc/check/products.h"
#include "csrc/check/round_tokens.h"

namespace fpx {
namespace {

constexpr i64 kGateTokens = 3;  // of a gate

// Random values for each token, which repeat after kTokenPeriod.
class Rows {
 public:
  Rows(i64 width, Random& random)
      : width_(width), values_(random_values(kTokenPeriod * width, random)) {}

  double at(i64 token, i64 row) const { return values_[token % kTokenPeriod * width_ + row]; }
  const u8* upload(Trial& trial, Dtype dtype, i64 count) const {
    return trial.input(to_bytes(values_, dtype), count * width_ * info(dtype).bytes);
  }

  // Times kWholeFactor, which makes whole numbers of them.
  static constexpr float kWholeFactor = 256;
  const int* upload_whole(Trial& trial, i64 count) const {
    std::vector<int> whole(values_.size());
    std::ranges::transform(values_, whole.begin(),
                           [](float value) { return static_cast<int>(value * kWholeFactor); });
    return trial.input(whole, count * width_);
  }

 private:
  i64 width_;
  std::vector<float> values_;
};

// Both factors repeat after kTokenPeriod rows. The rank ends inside a slice of most matrix units.
class LowRankReference {
 public:
  explicit LowRankReference(Random& random) : low_(kRank, random), up_(kRank, random) {
    for (i64 i = 0; i < kTokenPeriod * kTokenPeriod; ++i) {
      double& sum = sums_.emplace_back();
      for (i64 k = 0; k < kRank; ++k) sum += low_.at(i / kTokenPeriod, k) * up_.at(i, k);
    }
  }

  LowRankTerm upload(Trial& trial, Dtype dtype, i64 tokens, i64 size_n) const {
    return {low_.upload(trial, dtype, tokens), kRank, up_.upload(trial, dtype, size_n), kRank};
  }

  // Each of its MMAs also rounds the sum that it is added to.
  Expected added_to(Expected product, i64 token, i64 row) const {
    return {product.value + sums_[token % kTokenPeriod * kTokenPeriod + row % kTokenPeriod],
            product.allowance + 0x1p-19 * (kRank + std::abs(product.value))};
  }

 private:
  static constexpr i64 kRank = i64{5} * kRankStep;
  Rows low_;
  Rows up_;
  std::vector<double> sums_;
};

// One output, from its operands on.
class OutputReference {
 public:
  OutputReference(const Problem& problem, i64 size_n, Random& random)
      : problem_(problem),
        size_n_(size_n),
        gate_(problem.has_gate ? size_n : 0, random),
        residual_(problem.has_residual ? size_n : 0, random) {}

  void upload(Trial& trial, i64 tokens, EpilogueInputs& fused) {
    if (problem_.has_gate)
      fused.gate = gate_.upload(trial, problem_.dtype, ceil_div(tokens, kGateTokens));
    if (problem_.has_residual) fused.residual = residual_.upload(trial, problem_.dtype, tokens);
    fused.gate_stride = fused.residual_stride = size_n_;
    fused.gate_tokens = kGateTokens;
    tokens_ = tokens;
  }

  // operand(i, token, row) repeats after kTokenPeriod. `out` has rows of `stride` values.
  template <class Operand>
  void compare(const u8* out, i64 stride, Operand operand, Comparison& comparison) const {
    const int last = info(problem_.epilogue).operands - 1;
    for (i64 first = 0; first < kTokenPeriod; ++first) {
      for (i64 row = 0; row < size_n_; ++row) {
        const Expected applied =
            apply(problem_.epilogue, operand(0, first, row), operand(last, first, row));
        for (i64 token = first; token < tokens_; token += kTokenPeriod) {
          comparison.add(value_at(problem_.dtype, out, token * stride + row),
                         rounded(with_gate_and_residual(applied, token, row), problem_.dtype),
                         token, row);
        }
      }
    }
  }

 private:
  Expected with_gate_and_residual(Expected applied, i64 token, i64 row) const {
    const double gate = problem_.has_gate ? gate_.at(token / kGateTokens, row) : 1;
    const double residual = problem_.has_residual ? residual_.at(token, row) : 0;
    return {applied.value * gate + residual,
            applied.allowance * std::abs(gate) +
                0x1p-22 * (std::abs(applied.value) + std::abs(residual))};
  }

  const Problem& problem_;
  i64 size_n_;
  Rows gate_;
  Rows residual_;
  i64 tokens_ = 0;
};

}  // namespace

std::string check_linear(const KernelSource& source, Trial& trial, Random& random) {
  const Problem& problem = source.problem;
  const i64 tokens = source.launch.block_m + std::clamp(source.launch.block_m - 1, 1, 5);
  LinearArguments<kMaxSegments> arguments{nullptr, 0, tokens, {}, {}, {}};
  const Activations x(problem, random);
  x.upload(trial, problem, arguments);

  const std::size_t operands = info(problem.epilogue).operands;
  std::vector<SegmentReference> segments;
  std::vector<OutputReference> outputs;
  const i64 value_bytes = info(problem.dtype).bytes;
  const auto bytes_of_output = [&](std::size_t i) {
    return tokens * problem.output_width(i) * value_bytes;
  };
  std::vector<LowRankReference> terms;
  u8* memory = nullptr;
  for (std::size_t i = 0; i < problem.segments.size(); ++i) {
    arguments.segment[i] =
        segments.emplace_back(source, problem.segments[i], x, random).upload(trial, problem.dtype);
    if (problem.has_low_rank) {
      arguments.segment[i].low_rank = terms.emplace_back(random).upload(
          trial, problem.dtype, tokens, problem.segments[i].size_n);
    }
    if (i % operands != 0) continue;
    outputs.emplace_back(problem, problem.segments[i].size_n, random)
        .upload(trial, tokens, arguments.fused);
    if (problem.first_column(i) == problem.margins.left) memory = trial.output(bytes_of_output(i));
    arguments.segment[i].out = memory + problem.first_column(i) * value_bytes;
  }
  if (!trial.launch(arguments)) return kOverrun;

  Comparison comparison;
  std::vector<u8> out;
  for (std::size_t i = 0; i < problem.segments.size(); i += operands) {
    const i64 column = problem.first_column(i);
    if (column == problem.margins.left) {
      const u8* const start = static_cast<u8*>(arguments.segment[i].out) - column * value_bytes;
      out = trial.read<u8>(start, bytes_of_output(i));
    }
    outputs[i / operands].compare(
        &out[column * value_bytes], problem.output_width(i),
        [&](int operand, i64 token, i64 row) {
          const Expected product = segments[i + operand].at(token, row);
          return terms.empty() ? product : terms[i + operand].added_to(product, token, row);
        },
        comparison);
  }
  return comparison.fault();
}

std::string check_epilogue(const Problem& problem, Trial& trial, Random& random) {
  constexpr i64 kTokens = kTokenPeriod + 4;
  const i64 size_n = problem.segments[0].size_n;
  const std::array operands{Rows(size_n, random), Rows(size_n, random)};
  OutputReference output(problem, size_n, random);
  const bool rounds = problem.output != InputType::same;
  const bool is_int8 = problem.input == InputType::int8;
  const auto upload = [&](const Rows& rows) -> const void* {
    if (is_int8) return rows.upload_whole(trial, kTokens);
    return rows.upload(trial, problem.dtype, kTokens);
  };
  EpilogueArguments arguments{
      {upload(operands[0]), upload(operands[1])}, nullptr, kTokens, {}, size_n, size_n};
  const i64 bytes = kTokens * size_n * (rounds ? 1 : info(problem.dtype).bytes);
  arguments.out = trial.output(bytes);
  arguments.out_scales = reinterpret_cast<float*>(trial.output(kTokens * sizeof(float)));
  output.upload(trial, kTokens, arguments.fused);

  // After an unscaled GEMM. The tokens' scales bring the products back near 1.
  const std::vector<float> token_scales = random_values(kTokenPeriod, random);
  const std::vector<float> scales = random_values(2 * size_n, random);
  const std::vector<float> biases = random_values(2 * size_n, random);
  std::vector<float> x_scales = token_scales;
  for (float& scale : x_scales) {
    scale *= is_int8 ? 1 / Rows::kWholeFactor : gemm_scale(problem) * gemm_scale(problem);
  }
  arguments.fused.x_scales = trial.input(x_scales, kTokens);
  arguments.scales = trial.input(scales);
  arguments.biases = trial.input(to_bytes(biases, problem.dtype));
  if (!trial.launch(kTokens * size_n, &arguments)) return kOverrun;

  const auto operand = [&](int index, i64 token, i64 row) {
    const double product = operands.at(index).at(token, row);
    if (problem.input == InputType::same) return Expected{product, 0};
    const i64 place = index * size_n + row;
    return Expected{product * token_scales[token % kTokenPeriod] * scales[place] + biases[place],
                    0x1p-22};
  };
  if (rounds) {
    const int last = info(problem.epilogue).operands - 1;
    return compare_rounded(problem.output, trial, arguments.out, arguments.out_scales, kTokens,
                           size_n, [&](i64 token, i64 row) {
                             return apply(problem.epilogue, operand(0, token, row),
                                          operand(last, token, row));
                           });
  }
  Comparison comparison;
  output.compare(trial.read<u8>(arguments.out, bytes).data(), size_n, operand, comparison);
  return comparison.fault();
}

}  // namespace fpx
