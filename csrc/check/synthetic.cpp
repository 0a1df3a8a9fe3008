#include "csrc/check/synthetic.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "csrc/cpu/linear.h"

namespace fpx {
namespace {

constexpr Element kFloat16{5, 10};
constexpr i64 kPeriodTiles = 7;  // no block of rows is a multiple of it
constexpr int kScalePeriod = 5;

void limit_block_scales(const Layout& layout, std::vector<u8>& codes) {
  constexpr u8 kLargest = 0x7E;
  constexpr u8 kSmallest = 0x0F;
  for (std::size_t tile = 0; tile < codes.size(); tile += layout.tile_bytes()) {
    for (int i = 0; i < kTileRows * kSteps; ++i) {
      u8& scale = codes[tile + layout.block_scale_offset(0) + i];
      scale = i / kSteps % 3 == 1 ? scale & kSmallest : scale % (kLargest + 1);
    }
  }
}

}  // namespace

std::vector<u8> random_bytes(std::size_t count, Random& random) {
  std::vector<u8> bytes(count);
  std::ranges::generate(bytes, [&] { return static_cast<u8>(random()); });
  return bytes;
}

std::vector<float> random_values(std::size_t count, Random& random) {
  std::vector<float> values(count);
  std::ranges::generate(values, [&] {
    const auto magnitude = static_cast<float>(64 + random() % 192) / 256;
    return random() % 2 == 0 ? magnitude : -magnitude;
  });
  return values;
}

SyntheticWeight::SyntheticWeight(const Format& format, i64 rows, i64 depth, Random& random)
    : period(std::min(ceil_div(rows, kTileRows), kPeriodTiles) * kTileRows),
      codes(random_bytes(tile_count(period, depth) * format.layout.tile_bytes(), random)),
      values(period * depth),
      scales(rows) {
  if (format.layout.has_block_scales()) limit_block_scales(format.layout, codes);
  const std::vector<float> ones(period, 1);
  const cpu::Weight weight{&format, codes.data(), ones.data(), period, depth};
  cpu::dequantize(weight, values.data(), 0, cpu::dequantize_jobs(weight));

  for (i64 first = 0; first < period; ++first) {
    const float* const row = &values[first * depth];
    const double norm = std::sqrt(std::inner_product(row, row + depth, row, 0.0));
    for (i64 i = first; i < rows; i += period) {
      const double factor = 1 + static_cast<double>(i % kScalePeriod) / kScalePeriod;
      scales[i] = static_cast<float>(norm > 0 ? factor / norm : factor);
    }
  }
}

u16 to_bits(Dtype dtype, float value) {
  return dtype == Dtype::float16 ? encode_value(kFloat16, value) : as_bits(value) >> 16;
}

double value_at(Dtype dtype, const u8* items, std::size_t index) {
  const std::size_t bytes = info(dtype).bytes;
  u32 bits = 0;
  std::memcpy(&bits, items + index * bytes, bytes);
  if (dtype != Dtype::float16) return as_float(dtype == Dtype::bfloat16 ? bits << 16 : bits);
  constexpr u32 kInfinity = 0x7C00;
  if ((bits & kInfinity) == kInfinity) return std::numeric_limits<double>::quiet_NaN();
  return decode_code(kFloat16, bits);
}

double rounding_error(Dtype dtype, double value) {
  if (dtype == Dtype::float16) return 0x1p-11 * std::max(std::abs(value), 0x1p-14);
  return (dtype == Dtype::bfloat16 ? 0x1p-8 : 0x1p-24) * std::abs(value);
}

}  // namespace fpx
