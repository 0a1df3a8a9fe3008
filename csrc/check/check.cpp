#include "csrc/check/check.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "csrc/check/synthetic.h"
#include "csrc/check/trial.h"
#include "csrc/cpu/conversions.h"

namespace fpx {
namespace {

constexpr const char* kOverrun = "it wrote past the end of its output";
constexpr i64 kTokenPeriod = 13;
constexpr std::size_t kCastCount = 8192 + 259;  // a whole block, and a rest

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

// Of a row that was not sampled. Any value but NaN will do.
constexpr Expected kUnknown{0, std::numeric_limits<double>::infinity()};

std::vector<u16> to_dtype(const std::vector<float>& values, Dtype dtype) {
  std::vector<u16> bits(values.size());
  std::ranges::transform(values, bits.begin(), [&](float value) {
    return static_cast<u16>(bits_of(number_of(dtype), value));
  });
  return bits;
}

// A weight in place may have no scale to bring it near 1, and then some outputs overflow.
Expected rounded(Expected exact, Dtype dtype) {
  constexpr double kLargestFloat16 = 65504;
  const double most = std::abs(exact.value) + exact.allowance;
  if (dtype == Dtype::float16 && most > kLargestFloat16) return kUnknown;
  return {exact.value, exact.allowance + rounding_error(dtype, most)};
}

// One segment's outputs before the epilogue.
class SegmentReference {
 public:
  SegmentReference(const Problem& problem, SegmentShape shape, const std::vector<float>& x,
                   Random& random)
      : weight_(problem, shape.rows, random),
        bias_(shape.has_bias ? random_values(shape.rows, random) : std::vector<float>()) {
    // A share of the terms' magnitudes. It grows with K, because a matrix unit may truncate its
    // float32 sums, and such errors do not cancel.
    const double sum_error = 0x1p-19 * std::max(1.0, static_cast<double>(problem.depth) / 1024);
    for (i64 token = 0; token < kTokenPeriod; ++token) {
      for (i64 row = 0; row < weight_.samples(); ++row) {
        Expected& sum = sums_.emplace_back();
        const float* const weights = weight_.sample(row);
        for (i64 k = 0; k < problem.depth; ++k) {
          const double term = double{x[token * problem.depth + k]} * weights[k];
          sum.value += term;
          sum.allowance += sum_error * std::abs(term);
        }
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

Expected apply_epilogue(Epilogue epilogue, const SegmentReference* operands, i64 token, i64 row) {
  const Expected first = operands[0].at(token, row);
  if (epilogue == Epilogue::identity) return first;
  const Expected second = operands[1].at(token, row);
  const double gate = first.value / (1 + std::exp(-first.value));
  constexpr double kSteepestSlope = 1.1;
  return {gate * second.value,
          kSteepestSlope * first.allowance * std::abs(second.value) +
              std::abs(gate) * (second.allowance + 1e-5 * std::abs(second.value))};
}

// Rows are followed by NaN, which a read past K would pick up.
const u16* upload_tokens(Trial& trial, const std::vector<u16>& x, i64 depth, i64 stride,
                         i64 tokens) {
  std::vector<u16> padded(kTokenPeriod * stride, 0xFFFF);
  for (i64 token = 0; token < kTokenPeriod; ++token) {
    std::copy_n(&x[token * depth], depth, &padded[token * stride]);
  }
  return trial.input(padded, tokens * stride);
}

std::string check_linear(const KernelSource& source, Trial& trial, Random& random) {
  const Problem& problem = source.problem;
  const Dtype dtype = problem.dtype;
  const i64 tokens = source.launch.block_tokens + std::min(source.launch.block_tokens - 1, 5);
  const i64 stride = problem.depth + 8;
  std::vector<float> x = random_values(kTokenPeriod * problem.depth, random);
  if (problem.storage.is_foreign()) {
    for (float& value : x) value /= 1024;
  }
  LinearArguments<kMaxSegments> arguments{
      upload_tokens(trial, to_dtype(x, dtype), problem.depth, stride, tokens), stride, tokens, {}};

  const std::size_t operands = info(problem.epilogue).operands;
  const auto out_bytes = [&](std::size_t i) { return 2 * tokens * problem.segments[i].rows; };
  std::vector<SegmentReference> references;
  for (std::size_t i = 0; i < problem.segments.size(); ++i) {
    arguments.segment[i] =
        references.emplace_back(problem, problem.segments[i], x, random).upload(trial, dtype);
    if (i % operands == 0) arguments.segment[i].out = trial.output(out_bytes(i));
  }
  if (!trial.launch(tokens, &arguments)) return kOverrun;

  Comparison comparison;
  for (std::size_t i = 0; i < references.size(); i += operands) {
    const i64 rows = problem.segments[i].rows;
    const std::vector<u8> out = trial.read<u8>(arguments.segment[i].out, out_bytes(i));
    for (i64 token = 0; token < tokens; ++token) {
      for (i64 row = 0; row < rows; ++row) {
        const Expected expected =
            rounded(apply_epilogue(problem.epilogue, &references[i], token, row), dtype);
        comparison.add(value_at(dtype, out.data(), token * rows + row), expected, token, row);
      }
    }
  }
  return comparison.fault();
}

// The output is the size of a whole layer, so only its first and last rows come back.
std::string check_dequantize(const Problem& problem, Trial& trial, Random& random) {
  const i64 rows = problem.segments[0].rows;
  const i64 row_bytes = problem.depth * info(problem.dtype).bytes;
  const SyntheticWeight weight(problem, rows, random);
  u8* const out = trial.output(rows * row_bytes);
  const DequantizeArguments arguments{weight.upload(trial), out};
  if (!trial.launch(0, &arguments)) return kOverrun;

  Comparison comparison;
  const i64 count = std::min(rows, weight.samples());
  for (const i64 first : {i64{0}, rows - count}) {
    const std::vector<u8> sample = trial.read<u8>(out + first * row_bytes, count * row_bytes);
    for (i64 row = first; row < first + count; ++row) {
      const std::optional<i64> index = weight.sample_of(row);
      for (i64 k = 0; k < problem.depth; ++k) {
        const double value = index ? double{weight.sample(*index)[k]} * weight.factor(row) : 0;
        comparison.add(
            value_at(problem.dtype, sample.data(), (row - first) * problem.depth + k),
            index ? rounded({value, 0x1p-22 * std::abs(value)}, problem.dtype) : kUnknown, row, k);
      }
    }
  }
  return comparison.fault();
}

std::vector<u8> random_codes(const Format& format, std::size_t count, Random& random) {
  std::vector<u8> codes = random_bytes(count, random);
  for (u8& code : codes) code >>= kMaxBits - format.layout.element.bits();
  return codes;
}

template <class T>
std::string compare_bytes(const Trial& trial, const void* out, const std::vector<T>& expected) {
  const std::vector<u8> actual = trial.read<u8>(out, expected.size() * sizeof(T));
  const auto* const bytes = reinterpret_cast<const u8*>(expected.data());
  Comparison comparison;
  for (i64 i = 0; i < std::ssize(actual); ++i) {
    comparison.add(actual[i], {static_cast<double>(bytes[i]), 0}, i / i64{sizeof(T)},
                   i % i64{sizeof(T)});
  }
  return comparison.fault();
}

template <class Out, class In, class Convert>
std::string check_cast(const std::vector<In>& in, Convert on_cpu, Trial& trial) {
  std::vector<Out> expected(in.size());
  on_cpu(CastArguments{in.data(), expected.data(), std::ssize(in)});
  const CastArguments arguments{trial.input(in), trial.output(in.size() * sizeof(Out)),
                                std::ssize(in)};
  if (!trial.launch(arguments.count, &arguments)) return kOverrun;
  return compare_bytes(trial, arguments.out, expected);
}

std::string check_pack(const Format& format, Trial& trial, Random& random) {
  constexpr i64 kRows = 37;
  constexpr i64 kDepth = 203;
  constexpr i64 kTiles = tile_count(kRows, kDepth);
  const std::vector<u8> codes = random_codes(format, kRows * kDepth, random);
  // Enough for the widest numbers in the smallest groups.
  const std::vector<u8> scales = random_bytes(4 * kRows * ceil_div(kDepth, kStepDepth), random);
  const std::vector<u8> shifts = random_bytes(scales.size(), random);
  std::vector<u8> expected(kTiles * format.layout.tile_bytes());
  cpu::pack(format, {codes.data(), scales.data(), shifts.data(), expected.data(), kRows, kDepth}, 0,
            kTiles);
  const PackArguments arguments{trial.input(codes),
                                trial.input(scales),
                                trial.input(shifts),
                                trial.output(expected.size()),
                                kRows,
                                kDepth};
  if (!trial.launch(kTiles * kChunks, &arguments)) return kOverrun;
  return compare_bytes(trial, arguments.tiles, expected);
}

// From under the smallest code to over the largest, with ties among them.
std::vector<float> values_to_encode(const Format& format, std::size_t count, Random& random) {
  const Element element = format.layout.element;
  const int top = std::ilogb(largest_value(element)) + 2;
  const int octaves = (1 << element.exponent_bits) + element.mantissa_bits + 3;
  std::vector<float> values = random_values(count, random);
  for (float& value : values) {
    value = std::ldexp(value, top - static_cast<int>(random() % octaves));
  }
  return values;
}

std::string check_encode(const Problem& problem, Trial& trial, Random& random) {
  const std::vector<float> values = values_to_encode(*problem.format, kCastCount, random);
  const auto on_cpu = [&](const CastArguments& arguments) {
    cpu::encode(*problem.format, problem.dtype, arguments, 0, arguments.count);
  };
  return problem.dtype == Dtype::float32
             ? check_cast<u8>(values, on_cpu, trial)
             : check_cast<u8>(to_dtype(values, problem.dtype), on_cpu, trial);
}

std::string check_decode(const Format& format, Trial& trial, Random& random) {
  const auto on_cpu = [&](const CastArguments& arguments) {
    cpu::decode(format, arguments, 0, arguments.count);
  };
  return check_cast<float>(random_codes(format, kCastCount, random), on_cpu, trial);
}

}  // namespace

std::string find_fault(const KernelSource& source, const LoadedKernel& kernel, const Driver& driver,
                       const Caller& caller) {
  const Format& format = *source.problem.format;
  Trial trial(kernel, driver, caller);
  Random random;  // NOLINT(bugprone-random-generator-seed): a verdict must be repeatable
  switch (source.kind) {
    case Kind::small_m:
    case Kind::tiled:
      return check_linear(source, trial, random);
    case Kind::dequantize:
      return check_dequantize(source.problem, trial, random);
    case Kind::encode:
      return check_encode(source.problem, trial, random);
    case Kind::decode:
      return check_decode(format, trial, random);
    case Kind::pack:
      return check_pack(format, trial, random);
  }
  throw std::logic_error("unknown kind of kernel");
}

}  // namespace fpx
