#include "codegen/plain_emitter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <vector>

#include "codegen/device/common/permutation.h"
#include "codegen/instantiate.h"

namespace fpx {
namespace {

using fmt::arg;

constexpr std::string_view kEpilogueMembers = R"(
  using Product = {product};
  static constexpr bool kRounds = {rounds};
  static constexpr bool kAppliesScales = {applies_scales};
  static constexpr int kProductExponent = {product_exponent};
  static constexpr int kThreadItems = {thread_items};)";

constexpr std::string_view kRounderMembers = R"(
  FPX_INLINE static constexpr Element rounded() {{
    return {{{exponent_bits}, {mantissa_bits}, Encoding{{{encoding}}}}};
  }}
  static constexpr int kN = {size_n};)";

constexpr std::string_view kRoundTokensMembers = R"(
  using Value = {value};
  static constexpr int kParts = {parts};
  FPX_INLINE static constexpr int start(int part) {{
    constexpr int kStarts[] = {{{starts}}};
    return kStarts[part];
  }})";

constexpr std::string_view kDequantizeMembers = R"(
  using Value = {value};
  using Input = {input};
  static constexpr int kK = {size_k};
  static constexpr int kBlockN = {block_n};
  static constexpr int kWeights = {weights};
  static constexpr int kGemmExponent = {gemm_exponent};
  static constexpr int {own_name} = {own_value};)";

constexpr std::string_view kCastMembers = R"(
  using Value = {value};
  static constexpr int kThreadItems = {thread_items};)";

// An activation is under 2^9, and a decoded weight is under 2^(2^exponent_bits - 7). The largest
// possible product then stays under 2^15, and float16 has 29 octaves of normal numbers below that.
int gemm_exponent(const Problem& problem) {
  if (problem.input == InputType::same || problem.input == InputType::int8) return 0;
  const int sum_bits = static_cast<int>(std::bit_width(static_cast<u32>(problem.size_k - 1))) +
                       (1 << problem.layout().element.exponent_bits) + 2;
  return (15 - sum_bits) >> 1;
}

std::string rounder_members(InputType type, i64 size_n) {
  const Element rounded = info(type).element;
  return fmt::format(kRounderMembers, arg("exponent_bits", rounded.exponent_bits),
                     arg("mantissa_bits", rounded.mantissa_bits),
                     arg("encoding", static_cast<int>(rounded.encoding)), arg("size_n", size_n));
}

// Of a kernel whose blocks each round a token. With several on a compute unit, one loads while
// another waits for its peak.
KernelSource instantiate_rounder(const Template& kernel, const Problem& problem,
                                 const Target& target) {
  constexpr i64 kMostThreads = 512;
  const i64 size_n = problem.output_width(0);
  const int lanes = target.family->hardware.lanes;
  const i64 runs = ceil_div(size_n, kMostThreads * kStepK);
  const auto waves = static_cast<int>(ceil_div(size_n, runs * kStepK * lanes));
  KernelSource source = instantiate(kernel, problem, target, waves * lanes);
  source.launch.block_items = size_n;
  source.launch.shared_bytes = waves * static_cast<int>(sizeof(u32));
  source.properties.emplace_back("output", info(problem.output).name);
  return source;
}

// A kernel whose blocks each expand one tile of K, for some rows.
KernelSource emit_expansion(Template kernel, const Problem& problem, const Target& target,
                            int weights) {
  validate(problem);
  const bool is_foreign = problem.storage.is_foreign();
  const int block_tiles = is_foreign ? 2 : 1;
  const i64 size_n = problem.segments[0].size_n;
  // The padding is one store of each quarter, which puts neighbouring rows in different banks.
  const int row_bytes =
      kTileK * problem.input_bytes() + kQuarters * std::max(2 * problem.input_bytes(), 4);
  kernel.members =
      fmt::format(kDequantizeMembers, arg("value", info(problem.dtype).device_type),
                  arg("input", info(problem.input).device_type), arg("size_k", problem.size_k),
                  arg("block_n", block_tiles * kTileN), arg("weights", weights),
                  arg("gemm_exponent", gemm_exponent(problem)),
                  arg("own_name", is_foreign ? "kN" : "kRowBytes"),
                  arg("own_value", is_foreign ? size_n : row_bytes));

  KernelSource source = instantiate(kernel, problem, target, block_tiles * kChunks);
  source.launch.shared_bytes = is_foreign ? 0 : kTileN * row_bytes;
  source.launch.blocks = ceil_div(problem.size_k, kTileK);
  source.launch.block_m = block_tiles * kTileN;
  source.launch.uses_pdl = target.family->has_pdl;
  source.properties.emplace_back("dtype", info(problem.dtype).name);
  if (is_foreign) source.properties.emplace_back("n", std::to_string(size_n));
  source.properties.emplace_back("k", std::to_string(problem.size_k));
  if (weights > 1) source.properties.emplace_back("weights", "several");
  describe_input(source);
  return source;
}

}  // namespace

float gemm_scale(const Problem& problem) { return power_of_two(gemm_exponent(problem)); }

KernelSource emit_epilogue(const Problem& problem, std::size_t segment, const Target& target,
                           i64 size_n) {
  Problem output = problem;
  output.segments = SegmentShapes({size_n, false});
  output.concatenates = false;
  output.margins = {};
  const int thread_items =
      problem.output_width(segment) % 8 == 0 ? 16 / info(output.dtype).bytes : 1;
  const bool rounds = problem.output != InputType::same;
  const Template kernel{
      Kind::epilogue, "kernels/epilogue.h", "EpilogueArguments",
      output_members(output) + rounder_members(problem.output, size_n) +
          fmt::format(
              kEpilogueMembers, arg("product", problem.input == InputType::int8 ? "int" : "Value"),
              arg("rounds", rounds), arg("applies_scales", problem.input != InputType::same),
              arg("product_exponent", 2 * gemm_exponent(problem)),
              arg("thread_items", thread_items))};
  constexpr int kThreads = 256;
  KernelSource source = rounds ? instantiate_rounder(kernel, output, target)
                               : instantiate(kernel, output, target, kThreads);
  if (!rounds) source.launch.block_items = i64{kThreads} * thread_items;
  source.properties.emplace_back("dtype", info(output.dtype).name);
  source.properties.emplace_back("n", std::to_string(size_n));
  describe_epilogue(source);
  describe_input(source);
  return source;
}

Problem rounding_problem(Dtype dtype, std::span<const i64> widths, InputType type,
                         const Norm& norm) {
  if (type == InputType::same) throw std::invalid_argument("tokens are rounded to an 8-bit dtype");
  Problem problem{.format = &format_of(type),
                  .dtype = dtype,
                  .size_k = 0,
                  .segments = {},
                  .concatenates = true,
                  .output = type,
                  .norm = norm};
  for (const i64 width : widths) problem.segments.push_back({width, false});
  const auto is_ragged = [](i64 width) { return width < 1 || width % kStepK != 0; };
  if (widths.empty() || widths.size() > kMaxTokenParts || std::ranges::any_of(widths, is_ragged) ||
      problem.output_width(0) > kMaxRoundedN) {
    throw std::invalid_argument(
        fmt::format("a token to round has 1 to {} parts, whose widths are multiples of {} and add "
                    "up to at most {}, not {}",
                    kMaxTokenParts, kStepK, kMaxRoundedN, widths));
  }
  return problem;
}

KernelSource emit_round_tokens(const Problem& problem, const Target& target) {
  std::vector<i64> starts(problem.segments.size());
  for (std::size_t i = 0; i < starts.size(); ++i) starts[i] = problem.first_column(i);
  const i64 size_n = problem.output_width(0);
  const Template kernel{
      Kind::round_tokens, "kernels/round_tokens.h", "RoundTokensArguments",
      rounder_members(problem.output, size_n) +
          fmt::format(kRoundTokensMembers, arg("value", info(problem.dtype).device_type),
                      arg("parts", starts.size()), arg("starts", fmt::join(starts, ","))) +
          norm_members(problem.norm)};
  KernelSource source = instantiate_rounder(kernel, problem, target);
  source.launch.uses_pdl = target.family->has_pdl;
  source.properties.emplace_back("dtype", info(problem.dtype).name);
  source.properties.emplace_back("k", std::to_string(size_n));
  describe_norm(source);
  return source;
}

KernelSource emit_dequantize(const Problem& problem, const Target& target) {
  const int weights = problem.segments.size() == 1 ? 1 : kMaxSegments;
  return emit_expansion(
      {Kind::dequantize,
       problem.storage.is_foreign() ? "kernels/foreign_dequantize.h" : "kernels/dequantize.h",
       fmt::format("DequantizeArguments<{}>", weights), ""},
      problem, target, weights);
}

KernelSource emit_gather(const Problem& problem, const Target& target) {
  return emit_expansion({Kind::gather, "kernels/gather.h", "GatherArguments", ""}, problem, target,
                        1);
}

KernelSource emit_conversion(Kind conversion, const Format& format, const Target& target,
                             Dtype dtype) {
  constexpr int kThreads = 256;
  const Problem problem{&format, dtype, 0, {}};
  if (conversion == Kind::pack) {
    return instantiate({Kind::pack, "kernels/conversions.h", "PackArguments", ""}, problem, target,
                       kThreads);
  }

  const int thread_items = 64 / info(dtype).bytes;
  const bool permutes = conversion == Kind::permute;
  const Template kernel{conversion, permutes ? "kernels/permute.h" : "kernels/conversions.h",
                        permutes ? "PermuteArguments" : "CastArguments",
                        fmt::format(kCastMembers, arg("value", info(dtype).device_type),
                                    arg("thread_items", thread_items))};
  KernelSource source = instantiate(kernel, problem, target, permutes ? kPermuteThreads : kThreads);
  source.launch.shared_bytes = permutes ? kPermuteWindowBytes : 0;
  source.launch.block_items = permutes ? 0 : i64{kThreads} * thread_items;
  source.launch.uses_pdl = permutes && target.family->has_pdl;
  source.properties.emplace_back("dtype", info(dtype).name);
  return source;
}

KernelSource emit_permute(Dtype dtype, const Target& target) {
  return emit_conversion(Kind::permute, any_format(), target, dtype);
}

}  // namespace fpx
