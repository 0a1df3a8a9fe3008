#include "csrc/check/requantize.h"

#include <array>

#include "csrc/check/comparison.h"
#include "csrc/cpu/linear.h"

namespace fpx {
namespace {

// The GPU may fuse multiplications and additions, so a tie may round either way.
void compare_requantized(const Problem& problem, const SyntheticWeight& weight,
                         const WeightToRequantize& result, const Trial& trial,
                         Comparison& comparison) {
  const Format& format = format_of(problem.input);
  const Element element = format.layout.element;
  const i64 size_k = problem.size_k;
  const std::vector<float> scales = trial.read<float>(result.out_scales, result.size_n);
  const std::vector<u8> tiles = trial.read<u8>(
      result.out_codes, tile_count(result.size_n, size_k) * format.layout.tile_bytes());
  // With the padding, which the fused kernels multiply too.
  const i64 rows = ceil_div(result.size_n, kTileN) * kTileN;
  const i64 width = ceil_div(size_k, kTileK) * kTileK;
  const std::vector<float> ones(rows, 1);
  std::vector<float> codes(rows * width);
  cpu::dequantize({{&format, rows, width}, {tiles.data(), ones.data()}}, 0, rows, codes.data());

  for (i64 row = 0; row < rows; ++row) {
    const bool exists = row < result.size_n;
    const float* const own = &codes[row * width];
    for (i64 k = exists ? size_k : 0; k < width; ++k) comparison.add(own[k], {0, 0}, row, k);
    if (!exists) continue;
    std::vector<double> exact(weight.sample(row), weight.sample(row) + size_k);
    if (is_rotated(element)) rotate_steps(exact.data(), size_k);
    const double factor = double{weight.factor(row)} * (is_rotated(element) ? kStepK : 1);
    double peak = 0;
    for (i64 k = 0; k < size_k; ++k) {
      const double allowance = 1.001 * half_step(element, own[k]) * scales[row];
      comparison.add(double{own[k]} * scales[row], {exact[k] * factor, allowance}, row, k);
      peak = std::max<double>(peak, std::abs(own[k]));
    }
    // A row may be all zeros. Any other must use the top half of the codes' range.
    const double largest = largest_value(element);
    const bool is_zero = std::ranges::all_of(exact, [](double value) { return value == 0; });
    comparison.add(peak, {is_zero ? 0 : largest, largest / 2}, row, width);
  }
}

}  // namespace

std::string check_requantize(const Problem& problem, Trial& trial, Random& random) {
  constexpr std::array<i64, 2> kRows{5, 43};
  const int tile_bytes = format_of(problem.input).layout.tile_bytes();
  std::vector<SyntheticWeight> weights;
  RequantizeArguments arguments{};
  for (std::size_t i = 0; i < kRows.size(); ++i) {
    const WeightData data = weights.emplace_back(problem, kRows[i], random).upload(trial);
    arguments.weights[i] = {data.codes, static_cast<const float*>(data.scales),
                            trial.output(tile_count(kRows[i], problem.size_k) * tile_bytes),
                            reinterpret_cast<float*>(trial.output(kRows[i] * sizeof(float))),
                            kRows[i]};
  }
  if (!trial.launch(arguments, std::ssize(weights))) return kOverrun;
  Comparison comparison;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    compare_requantized(problem, weights[i], arguments.weights[i], trial, comparison);
  }
  return comparison.fault();
}

}  // namespace fpx
