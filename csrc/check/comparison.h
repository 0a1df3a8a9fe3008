// Holds a kernel's outputs against what they should be.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

#include "codegen/device/common/rounding.h"
#include "csrc/check/synthetic.h"

namespace fpx {

constexpr const char* kOverrun = "it wrote past the end of its output";

struct Expected {
  double value;
  double allowance;
};

class Comparison {
 public:
  void add(double actual, Expected expected, i64 major, i64 minor) {
    ++count_;
    if (std::abs(actual - expected.value) <= expected.allowance) return;
    if (wrong_++ > 0) return;
    first_ = fmt::format("[{}, {}] is {:.6g}, not {:.6g}", major, minor, actual, expected.value);
  }

  std::string fault() const {
    return wrong_ == 0 ? "" : fmt::format("{} of {} outputs are wrong; {}", wrong_, count_, first_);
  }

 private:
  i64 count_ = 0;
  i64 wrong_ = 0;
  std::string first_;
};

// The most that a value was moved when it was rounded to this 8-bit code.
inline double half_step(Element element, double code) {
  return element.is_integer() ? 0.5 : std::max(std::abs(code) / 16, 0x1p-10);
}

// Of a row that was not sampled. Any value but NaN will do.
constexpr Expected kUnknown{0, std::numeric_limits<double>::infinity()};

inline std::vector<u16> to_dtype(const std::vector<float>& values, Dtype dtype) {
  std::vector<u16> bits(values.size());
  std::ranges::transform(values, bits.begin(), [&](float value) {
    return static_cast<u16>(bits_of(scale_type_of(dtype), value));
  });
  return bits;
}

inline std::vector<u8> to_bytes(const std::vector<float>& values, Dtype dtype) {
  const std::size_t size = info(dtype).bytes;
  std::vector<u8> bytes(values.size() * size);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const u32 bits = bits_of(scale_type_of(dtype), values[i]);
    std::memcpy(&bytes[i * size], &bits, size);
  }
  return bytes;
}

// A weight in place may have no scale to bring it near 1, and then some outputs overflow.
inline Expected rounded(Expected exact, Dtype dtype) {
  constexpr double kLargestFloat16 = 65504;
  const double most = std::abs(exact.value) + exact.allowance;
  if (dtype == Dtype::float16 && most > kLargestFloat16) return kUnknown;
  return {exact.value, exact.allowance + rounding_error(dtype, most)};
}

}  // namespace fpx
