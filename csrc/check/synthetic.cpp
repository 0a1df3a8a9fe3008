#include "csrc/check/synthetic.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

#include "csrc/cpu/linear.h"

namespace fpx {
namespace {

constexpr Element kFloat16{5, 10, Encoding::ieee};
constexpr i64 kPeriodTiles = 7;  // no block of rows is a multiple of it
constexpr int kScalePeriod = 5;
constexpr i64 kForeignSampleRows = i64{2} * cpu::kBlockN;  // at each end
constexpr std::size_t kPatternItems = 65521;  // a prime, so no stride is a multiple of it

// Between 0.25 and 2, with so few bits that products with codes are exact.
u32 random_scale(ScaleType type, Random& random) {
  if (type == ScaleType::e8m0) return 125 + random() % 4;
  const float value = std::abs(random_values(1, random)[0]) * static_cast<float>(1 + random() % 2);
  return type == ScaleType::e4m3 ? encode_value(e4m3(), value) : bits_of(type, value);
}

u32 random_zero(ZeroKind kind, ScaleType type, Element element, Random& random) {
  if (kind == ZeroKind::offset && type != ScaleType::int8)
    return bits_of(type, random_values(1, random)[0]);
  if (type == ScaleType::int4) {  // two of them
    const auto draw = [&] { return random_zero(kind, ScaleType::int8, element, random) & 0xF; };
    const u32 low = draw();
    return low | draw() << 4;
  }
  const Element range = element.is_integer() ? element : Element{0, 3, Encoding::integer};
  return bits_of(type, decode_code(range, random() % (1U << range.bits())));
}

template <class Draw>
void fill_scale_bytes(std::span<u8> bytes, ScaleType type, Draw draw) {
  const std::size_t size = bytes_of(type);
  const std::size_t pattern = std::min(bytes.size(), kPatternItems * size);
  for (std::size_t i = 0; i < pattern; i += size) {
    const u32 bits = draw(i / size);
    std::memcpy(&bytes[i], &bits, size);
  }
  for (std::size_t i = pattern; i < bytes.size(); i += pattern) {
    std::copy_n(bytes.begin(), std::min(pattern, bytes.size() - i), &bytes[i]);
  }
}

// Only 8-bit floats have codes that are not finite, and each of those has a byte to itself.
u8 random_code_byte(Element element, Random& random) {
  const auto byte = static_cast<u8>(random());
  return element.has_nan() && !element.is_finite(byte) ? 0 : byte;
}

void fill_tile(const Layout& layout, std::span<u8> tile, Random& random) {
  const auto part = [&](int first, int end) { return tile.subspan(first, end - first); };
  const int scales = layout.scales_offset(0);
  const int zeros = layout.zeros_offset(0);
  std::ranges::generate(part(0, scales), [&] { return random_code_byte(layout.element, random); });
  if (layout.has_records()) {
    std::ranges::generate(part(scales, layout.tile_bytes()),
                          [&] { return static_cast<u8>(random()); });
    for (int row = 0; row < kTileN; ++row) {
      fill_scale_bytes(
          tile.subspan(layout.scales_offset(row), std::size_t{2} * layout.record_terms()),
          ScaleType::float16,
          [&](std::size_t) { return random_scale(ScaleType::float16, random); });
    }
    if (layout.is_nested()) {
      fill_scale_bytes(part(zeros, layout.tile_bytes()), ScaleType::float32,
                       [&](std::size_t) { return random_scale(ScaleType::float32, random); });
    }
    return;
  }
  fill_scale_bytes(part(scales, zeros), layout.block_scale, [&](std::size_t i) -> u32 {
    if (layout.block_scale != ScaleType::e4m3) return random_scale(layout.block_scale, random);
    // Some rows have only the smallest.
    return random() % (i / kSteps % 3 == 1 ? 0x10 : e4m3().largest_code() + 1);
  });
  fill_scale_bytes(part(zeros, layout.tile_bytes()), layout.zero_type(), [&](std::size_t) {
    return random_zero(layout.zero_kind, layout.zero_type(), layout.element, random);
  });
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

SyntheticWeight::SyntheticWeight(const Problem& problem, i64 size_n, Random& random)
    : size_n_(size_n), size_k_(problem.size_k) {
  if (problem.storage.is_foreign()) {
    make_foreign(problem, random);
  } else {
    make_own(*problem.format, random);
  }
}

void SyntheticWeight::make_own(const Format& format, Random& random) {
  const i64 period = std::min(ceil_div(size_n_, kTileN), kPeriodTiles) * kTileN;
  const std::size_t tile_bytes = format.layout.tile_bytes();
  codes_.resize(tile_count(period, size_k_) * tile_bytes);
  for (std::size_t first = 0; first < codes_.size(); first += tile_bytes) {
    fill_tile(format.layout, std::span(codes_).subspan(first, tile_bytes), random);
  }
  const std::vector<float> ones(period, 1);
  const cpu::Weight weight{{&format, period, size_k_}, {codes_.data(), ones.data()}};
  values_.resize(period * size_k_);
  cpu::dequantize(weight, 0, period, values_.data());

  scales_.resize(size_n_);
  for (i64 first = 0; first < period; ++first) {
    const float* const row = sample(first);
    const double norm = std::sqrt(std::inner_product(row, row + size_k_, row, 0.0));
    for (i64 i = first; i < size_n_; i += period) {
      const double factor = 1 + static_cast<double>(i % kScalePeriod) / kScalePeriod;
      scales_[i] = static_cast<float>(norm > 0 ? factor / norm : factor);
    }
  }
}

void SyntheticWeight::make_foreign(const Problem& problem, Random& random) {
  const Element element = problem.format->layout.element;
  const Storage& storage = problem.storage;
  const StorageBytes bytes = storage_bytes(element, storage, size_n_, size_k_);
  codes_.resize(bytes.codes);
  fill_scale_bytes(codes_, ScaleType::int8,
                   [&](std::size_t) { return random_code_byte(element, random); });
  auto& [row_scales, block_scales, zeros] = foreign_scales_;
  const auto fill_scales = [&](std::vector<u8>& scales, i64 size, ScaleType type) {
    scales.resize(size);
    fill_scale_bytes(scales, type, [&](std::size_t) { return random_scale(type, random); });
  };
  fill_scales(row_scales, bytes.row_scales, storage.row_scales.type);
  fill_scales(block_scales, bytes.block_scales, storage.block_scales.type);
  zeros.resize(bytes.zeros);
  fill_scale_bytes(zeros, storage.zeros.type, [&](std::size_t) {
    return random_zero(storage.zero_kind, storage.zeros.type, element, random);
  });

  const cpu::Weight weight{{problem.format, size_n_, size_k_, storage},
                           {codes_.data(), row_scales.data(), block_scales.data(), zeros.data()}};
  const i64 first_rows = std::min(size_n_, kForeignSampleRows);
  last_rows_start_ = std::max(size_n_ - kForeignSampleRows, first_rows);
  values_.resize((first_rows + size_n_ - last_rows_start_) * size_k_);
  cpu::dequantize(weight, 0, first_rows, values_.data());
  cpu::dequantize(weight, last_rows_start_, size_n_, values_.data() + first_rows * size_k_);
}

WeightData SyntheticWeight::upload(Trial& trial) const {
  if (!scales_.empty()) {
    const std::size_t row_tile_bytes = codes_.size() / (samples() / kTileN);
    return {trial.input(codes_, ceil_div(size_n_, kTileN) * row_tile_bytes), trial.input(scales_)};
  }
  const auto input = [&](std::size_t i) {
    return foreign_scales_[i].empty() ? nullptr : trial.input(foreign_scales_[i]);
  };
  return {trial.input(codes_), input(0), input(1), input(2)};
}

std::optional<i64> SyntheticWeight::sample_of(i64 row) const {
  if (!scales_.empty()) return row % samples();
  if (row >= last_rows_start_) return samples() - (size_n_ - row);
  return row < kForeignSampleRows ? std::optional(row) : std::nullopt;
}

u32 bits_of(ScaleType type, float value) {
  if (type == ScaleType::int8) return static_cast<u8>(static_cast<int>(value));
  if (type == ScaleType::float16) return encode_value(kFloat16, value);
  return as_bits(value) >> (type == ScaleType::bfloat16 ? 16 : 0);
}

double value_at(Dtype dtype, const u8* items, i64 index) {
  return value_of(scale_type_of(dtype), load_scale(scale_type_of(dtype), items, index));
}

double rounding_error(Dtype dtype, double value) {
  if (dtype == Dtype::float16) return 0x1p-11 * std::max(std::abs(value), 0x1p-14);
  return (dtype == Dtype::bfloat16 ? 0x1p-8 : 0x1p-24) * std::abs(value);
}

}  // namespace fpx
