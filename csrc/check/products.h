// Synthetic activations, and what their products with a synthetic weight should be.
#pragma once

#include <numbers>

#include "csrc/check/comparison.h"
#include "csrc/cpu/norm.h"

namespace fpx {

constexpr i64 kTokenPeriod = 13;

class Activations {
  static constexpr float kEpsilon = 0.25F;

 public:
  Activations(const Problem& problem, Random& random)
      : values_(random_values(kTokenPeriod * problem.size_k, random)) {
    if (problem.storage.is_foreign()) {
      for (float& value : values_) value /= 1024;
    }
    if (problem.input == InputType::same) {
      bytes_ = to_bytes(values_, problem.dtype);
    } else {
      round_to_bytes(problem);
    }
    if (problem.norm) normalize(problem, random);
  }

  const float* token(i64 index) const {
    return &values_[index * std::ssize(values_) / kTokenPeriod];
  }

  // Rows are followed by NaN, which a read past K would pick up.
  void upload(Trial& trial, const Problem& problem,
              LinearArguments<kMaxSegments>& arguments) const {
    const i64 row_bytes = problem.size_k * problem.input_bytes();
    const i64 stride = row_bytes + 16;
    std::vector<u8> padded(kTokenPeriod * stride,
                           problem.input == InputType::e4m3_fnuz ? 0x80 : 0xFF);
    for (i64 token = 0; token < kTokenPeriod; ++token) {
      std::copy_n(&bytes_[token * row_bytes], row_bytes, &padded[token * stride]);
    }
    arguments.x = trial.input(padded, arguments.size_m * stride);
    arguments.x_stride = stride / problem.input_bytes();
    if (!scales_.empty()) arguments.fused.x_scales = trial.input(scales_, arguments.size_m);
    arguments.norm.epsilon_bits = as_bits(kEpsilon);
    for (std::size_t i = 0; i < norm_operands_.size(); ++i) {
      arguments.norm.operands[i] = trial.input(to_bytes(norm_operands_[i], problem.dtype));
    }
  }

 private:
  void normalize(const Problem& problem, Random& random) {
    const i64 size_k = problem.size_k;
    // So that each token has a mean, and another spread than its neighbours.
    for (i64 i = 0; i < std::ssize(values_); ++i) {
      const auto exponent = static_cast<int>(i / size_k % 3);
      values_[i] = std::ldexp(i % 2 == 0 ? std::abs(values_[i]) : values_[i], exponent);
    }
    bytes_ = to_bytes(values_, problem.dtype);
    for (int i = 0; i < problem.norm.step_count(); ++i) {
      norm_operands_.push_back(random_values(size_k, random));
    }
    for (i64 token = 0; token < kTokenPeriod; ++token) {
      const std::span row(&values_[token * size_k], size_k);
      cpu::normalize(problem.norm.kind, kEpsilon, row);
      for (std::size_t i = 0; i < norm_operands_.size(); ++i) {
        cpu::apply_step(problem.norm.steps[i], norm_operands_[i].data(), row);
      }
    }
  }

  void round_to_bytes(const Problem& problem) {
    const Element element = info(problem.input).element;
    for (int token = 0; token < kTokenPeriod; ++token)
      scales_.push_back(static_cast<float>(16 + token) / 2048);
    bytes_.resize(values_.size());
    for (std::size_t i = 0; i < values_.size(); ++i) {
      const u32 code = encode_value(element, 127 * values_[i]);
      bytes_[place_of_byte(static_cast<i64>(i))] = static_cast<u8>(code);
      values_[i] = decode_code(element, code) * scales_[i / problem.size_k];
    }
  }

  std::vector<float> values_;
  std::vector<u8> bytes_;
  std::vector<float> scales_;
  std::vector<std::vector<float>> norm_operands_;
};

// One segment's outputs before the epilogue.
class SegmentReference {
 public:
  SegmentReference(const KernelSource& source, SegmentShape shape, const Activations& x,
                   Random& random)
      : weight_(source.problem, shape.size_n, random),
        bias_(shape.has_bias ? random_values(shape.size_n, random) : std::vector<float>()) {
    const Problem& problem = source.problem;
    // A share of the terms' magnitudes. It grows with K, because a matrix unit may truncate its
    // sums, and such errors do not cancel. With 8-bit floats, Hopper keeps only 14 bits: by
    // tests/gpu/hopper_sums.py, 1 in 100,000 of these sums is then off by more than 0x1p-11.
    const bool has_short_sums =
        problem.input == InputType::e4m3 || problem.input == InputType::e4m3_fnuz;
    const auto size_k = static_cast<double>(problem.size_k);
    const double sum_error = has_short_sums ? 0x1p-10 * std::max(1.0, std::sqrt(size_k / 4096))
                                            : 0x1p-19 * std::max(1.0, size_k / 1024);
    // Roundings of weights, or of a norm's results, are independent, so they add as squares.
    const int roundings = (source.rounds_weights || problem.norm ? 1 : 0) +
                          (is_exact_in_16_bits(problem.layout().element.table) ? 0 : 1);
    const double weight_error = 6 * std::sqrt(roundings) * rounding_error(problem.dtype, 1);
    for (i64 token = 0; token < kTokenPeriod; ++token) {
      for (i64 row = 0; row < weight_.samples(); ++row) {
        const float* const weights = weight_.sample(row);
        const float* const values = x.token(token);
        double sum = 0;
        double magnitudes = 0;
        double squares = 0;
        for (i64 k = 0; k < problem.size_k; ++k) {
          const double term = double{values[k]} * weights[k];
          sum += term;
          magnitudes += std::abs(term);
          squares += term * term;
        }
        sums_.push_back({sum, sum_error * magnitudes + weight_error * std::sqrt(squares)});
      }
    }
  }

  Segment upload(Trial& trial, Dtype dtype) const {
    return {weight_.upload(trial), bias_.empty() ? nullptr : trial.input(to_dtype(bias_, dtype)),
            nullptr};
  }

  Expected at(i64 token, i64 row) const {
    const std::optional<i64> sample = weight_.sample_of(row);
    if (!sample) return kUnknown;
    const Expected sum = sums_[token % kTokenPeriod * weight_.samples() + *sample];
    const double bias = bias_.empty() ? 0 : bias_[row];
    return {sum.value * weight_.factor(row) + bias,
            sum.allowance * weight_.factor(row) + 0x1p-22 * std::abs(bias)};
  }

 private:
  SyntheticWeight weight_;
  std::vector<float> bias_;
  std::vector<Expected> sums_;
};

inline double activate(Epilogue epilogue, double x) {
#define FPX_FORMULA(plain, gated, Function, formula) \
  if (info(epilogue).activation == #plain) return formula;
  FPX_ACTIVATIONS(FPX_FORMULA)
  return x;
}

inline Expected apply(Epilogue epilogue, Expected first, Expected second) {
  constexpr double kSteepestSlope = 1.13;
  if (epilogue == Epilogue::identity) return first;
  const Expected activated{activate(epilogue, first.value),
                           kSteepestSlope * first.allowance + 1e-5 * std::abs(first.value)};
  if (info(epilogue).operands == 1) return activated;
  return {activated.value * second.value,
          activated.allowance * (std::abs(second.value) + second.allowance) +
              std::abs(activated.value) * second.allowance};
}

}  // namespace fpx
