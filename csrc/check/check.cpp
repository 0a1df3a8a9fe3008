#include "csrc/check/check.h"

#include <algorithm>
#include <cmath>

#include "csrc/check/comparison.h"
#include "csrc/check/dequantize.h"
#include "csrc/check/experts.h"
#include "csrc/check/gather.h"
#include "csrc/check/linear.h"
#include "csrc/check/requantize.h"
#include "csrc/check/round_tokens.h"
#include "csrc/check/trial.h"
#include "csrc/cpu/conversions.h"

namespace fpx {
namespace {

constexpr std::size_t kCastCount = 8192 + 259;  // a whole block, and a rest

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
  constexpr i64 kK = 203;
  constexpr i64 kTiles = tile_count(kRows, kK);
  const std::vector<u8> codes = random_codes(format, kRows * kK, random);
  // Enough for the widest numbers in the smallest groups.
  const std::vector<u8> scales = random_bytes(4 * kRows * ceil_div(kK, kStepK), random);
  const std::vector<u8> zeros = random_bytes(scales.size(), random);
  std::vector<u8> expected(kTiles * format.layout.tile_bytes());
  cpu::pack(format, {codes.data(), scales.data(), zeros.data(), expected.data(), kRows, kK}, 0,
            kTiles);
  const PackArguments arguments{trial.input(codes),
                                trial.input(scales),
                                trial.input(zeros),
                                trial.output(expected.size()),
                                kRows,
                                kK};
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

std::string check_permute(Dtype dtype, Trial& trial, Random& random) {
  struct Case {
    i64 size_m;
    u32 size_k;  // 37 does not divide it, so that its multiples make a permutation
    i64 restores;
  };
  // The last moves vectors, through several spans and windows.
  constexpr std::array kCases{Case{kPermutedRows + 3, 331, 0}, Case{kPermutedRows + 3, 331, 1},
                              Case{2, kPermuteWindowBytes / 2 + 8, 0}};
  const int bytes = info(dtype).bytes;
  for (const auto [size_m, size_k, restores] : kCases) {
    const i64 stride = size_k + 8;
    const std::vector<u8> in = random_bytes(size_m * stride * bytes, random);
    std::vector<u32> order(ceil_div(size_k, kTileK) * kTileK);
    for (u32 k = 0; k < size_k; ++k) order[k] = (37 * k + 11) % size_k ^ k;
    std::vector<u8> expected(size_m * size_k * bytes);
    cpu::permute(dtype,
                 {in.data(), stride, expected.data(), order.data(), size_m, size_k, restores}, 0,
                 size_m);
    const PermuteArguments arguments{
        trial.input(in), stride,  trial.output(expected.size()), trial.input(order), size_m,
        size_k,          restores};
    if (!trial.launch(arguments.items(), &arguments)) return kOverrun;
    if (std::string fault = compare_bytes(trial, arguments.out, expected); !fault.empty()) {
      return fault;
    }
  }
  return "";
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
    case Kind::warpgroup:
    case Kind::scalar:
      if (source.problem.experts != Experts::none) return check_grouped(source, trial, random);
      return check_linear(source, trial, random);
    case Kind::sort_pairs:
      return check_sort(trial, random);
    case Kind::sum_slots:
      return check_sum(source.problem, trial, random);
    case Kind::epilogue:
      return check_epilogue(source.problem, trial, random);
    case Kind::round_tokens:
      return check_round_tokens(source.problem, trial, random);
    case Kind::dequantize:
      return check_dequantize(source.problem, trial, random);
    case Kind::gather:
      return check_gather(source.problem, trial, random);
    case Kind::requantize:
      return check_requantize(source.problem, trial, random);
    case Kind::encode:
      return check_encode(source.problem, trial, random);
    case Kind::decode:
      return check_decode(format, trial, random);
    case Kind::pack:
      return check_pack(format, trial, random);
    case Kind::permute:
      return check_permute(source.problem.dtype, trial, random);
    case Kind::vendor_gemm:
    case Kind::expert_by_expert:
      break;
  }
  throw std::logic_error("this kind of kernel has no source");
}

}  // namespace fpx
