#include "csrc/cpu/requantize.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "csrc/cpu/conversions.h"
#include "csrc/cpu/linear.h"

namespace fpx::cpu {
namespace {

// Returns the scale of the codes.
float round_row(Element element, SplitScale old, std::span<float> values, u8* codes) {
  if (is_rotated(element)) rotate_steps(values.data(), std::ssize(values));
  u32 peak = 0;
  for (const float value : values) peak = larger(peak, magnitude_bits(value));
  const RowRounding rounding = RowRounding::of(element, old, peak);
  std::ranges::transform(values, codes, [&](float value) {
    return static_cast<u8>(encode_value(element, value * rounding.inverse));
  });
  return rounding.scale;
}

}  // namespace

void requantize(const Problem& problem, const WeightToRequantize& weight, i64 first_n_tile,
                i64 end_n_tile) {
  const Format& out_format = format_of(problem.input);
  const i64 size_k = problem.size_k;
  const i64 k_tiles = ceil_div(size_k, kTileK);
  std::vector<float> values(kTileN * size_k);
  std::vector<u8> codes(values.size());
  for (i64 n_tile = first_n_tile; n_tile < end_n_tile; ++n_tile) {
    const i64 first_row = n_tile * kTileN;
    const i64 rows = std::min<i64>(kTileN, weight.size_n - first_row);
    std::array<float, kTileN> powers{};
    std::ranges::transform(std::span(weight.scales + first_row, rows), powers.begin(),
                           [](float scale) { return SplitScale::of(scale).power; });
    const u8* const tiles = weight.codes + n_tile * k_tiles * problem.format->layout.tile_bytes();
    dequantize({{problem.format, rows, size_k}, {tiles, powers.data()}}, 0, rows, values.data());
    for (i64 row = 0; row < rows; ++row) {
      weight.out_scales[first_row + row] =
          round_row(out_format.layout.element, SplitScale::of(weight.scales[first_row + row]),
                    std::span(values).subspan(row * size_k, size_k), &codes[row * size_k]);
    }
    u8* const out = weight.out_codes + n_tile * k_tiles * out_format.layout.tile_bytes();
    pack(out_format, {codes.data(), nullptr, nullptr, out, rows, size_k}, 0, k_tiles);
  }
}

}  // namespace fpx::cpu
