#include "codegen/emitter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <stdexcept>

#include "codegen/device_headers.h"

namespace fpx {
namespace {

using fmt::arg;

constexpr std::string_view kInstantiation = R"(
namespace fpx {{

struct Spec {{
  FPX_INLINE static constexpr Layout layout() {{
    return {{{{{exponent_bits}, {mantissa_bits}}}, BlockScale{{{block_scale}}}}};  // {format}
  }}
  static constexpr int kThreads = {threads};{members}
}};

}}  // namespace fpx

FPX_KERNEL({threads}) {name}(const fpx::{arguments} args) {{
  fpx::{function}<fpx::Spec>(args);
}}
)";

constexpr std::string_view kSmallMMembers = R"(
  using Value = {value};
  using Epilogue = {epilogue};
  static constexpr int kDepth = {depth};
  static constexpr int kSegments = {segments};
  static constexpr u32 kBiasMask = {bias_mask:#b};
  FPX_INLINE static constexpr int rows(int segment) {{
    constexpr int kRows[] = {{{rows}}};
    return kRows[segment];
  }}
  static constexpr int kTokens = {tokens};
  static constexpr int kRowTiles = {row_tiles};
  static constexpr int kWaves = {waves};
  static constexpr int kStages = {stages};
  static constexpr bool kYieldsEarly = {yields_early};
  static constexpr int kTokenBytes = {token_bytes};)";

constexpr std::string_view kDequantizeMembers = R"(
  using Value = {value};
  static constexpr int kRows = {rows};
  static constexpr int kDepth = {depth};
  static constexpr int kRowBytes = {row_bytes};)";

struct Template {
  std::string_view header;
  std::string_view function;
  std::string arguments;
  std::string members;
};

KernelSource instantiate(const Template& kernel, const Format& format, const Target& target,
                         int threads) {
  const std::string name = fmt::format("fpx_{}_{}", kernel.function, format.name);
  const std::string instantiation = fmt::format(
      kInstantiation, arg("exponent_bits", format.layout.element.exponent_bits),
      arg("mantissa_bits", format.layout.element.mantissa_bits),
      arg("block_scale", static_cast<int>(format.layout.block_scale)), arg("format", format.name),
      arg("threads", threads), arg("members", kernel.members), arg("name", name),
      arg("arguments", kernel.arguments), arg("function", kernel.function));
  return {.name = name,
          .target = target,
          .text = join_device_headers({target.family->header, kernel.header}) + instantiation,
          .properties = {{"kernel", std::string(kernel.function)},
                         {"target", target.name},
                         {"format", std::string(format.name)}},
          .threads = threads,
          .shared_bytes = 0,
          .blocks = 0,
          .overlaps_launches = false};
}

void describe_shape(KernelSource& source, Dtype dtype, const std::string& rows, i64 depth) {
  source.properties.emplace_back("dtype", info(dtype).name);
  source.properties.emplace_back("n", rows);
  source.properties.emplace_back("k", std::to_string(depth));
}

}  // namespace

KernelSource emit_small_m(const Problem& problem, const Config& config, const Target& target) {
  validate(problem);
  if (const std::string_view obstacle = fused_obstacle(problem, target); !obstacle.empty()) {
    throw std::invalid_argument(std::string(obstacle));
  }
  validate(config, problem, target);
  std::vector<i64> rows;
  unsigned bias_mask = 0;
  for (const SegmentShape& segment : problem.segments) {
    bias_mask |= static_cast<unsigned>(segment.has_bias) << rows.size();
    rows.push_back(segment.rows);
  }
  const std::string row_list = fmt::to_string(fmt::join(rows, ","));
  const Template kernel{
      "small_m.h", "small_m", fmt::format("LinearArguments<{}>", rows.size()),
      fmt::format(kSmallMMembers, arg("value", info(problem.dtype).device_type),
                  arg("epilogue", info(problem.epilogue).device_type), arg("depth", problem.depth),
                  arg("segments", rows.size()), arg("bias_mask", bias_mask), arg("rows", row_list),
                  arg("tokens", config.tokens), arg("row_tiles", config.row_tiles),
                  arg("waves", config.waves), arg("stages", config.stages),
                  arg("yields_early", config.yields_early),
                  arg("token_bytes", token_bytes(problem, config)))};

  KernelSource source =
      instantiate(kernel, *problem.format, target, config.waves * target.family->lanes);
  source.shared_bytes = shared_bytes(problem, config);
  source.blocks = row_blocks(problem, config.row_tiles);
  source.overlaps_launches = target.family->overlaps_launches;
  describe_shape(source, problem.dtype, row_list, problem.depth);
  source.properties.emplace_back("bias", bias_mask != 0 ? "yes" : "no");
  source.properties.emplace_back("epilogue", info(problem.epilogue).name);
  source.properties.emplace_back("config", describe(config));
  return source;
}

KernelSource emit_dequantize(const Format& format, Dtype dtype, i64 rows, i64 depth,
                             const Target& target) {
  validate({&format, dtype, depth, SegmentShapes({rows, false})});
  constexpr int kTilesPerBlock = 2;
  // The padding is one store of each quarter, which puts neighbouring rows in different banks.
  const int row_bytes = (kTileDepth + 2 * kQuarters) * info(dtype).bytes;
  const Template kernel{
      "dequantize.h", "dequantize", "DequantizeArguments",
      fmt::format(kDequantizeMembers, arg("value", info(dtype).device_type), arg("rows", rows),
                  arg("depth", depth), arg("row_bytes", row_bytes))};

  KernelSource source = instantiate(kernel, format, target, kTilesPerBlock * kChunks);
  source.shared_bytes = kTilesPerBlock * kTileRows * row_bytes;
  source.blocks = ceil_div(tile_count(rows, depth), kTilesPerBlock);
  source.overlaps_launches = target.family->overlaps_launches;
  describe_shape(source, dtype, std::to_string(rows), depth);
  return source;
}

KernelSource emit_conversion(Conversion conversion, const Format& format, const Target& target) {
  constexpr int kThreads = 256;
  const std::array kernels{Template{"conversions.h", "encode", "CastArguments", ""},
                           Template{"conversions.h", "decode", "CastArguments", ""},
                           Template{"conversions.h", "pack", "PackArguments", ""}};
  return instantiate(kernels.at(static_cast<std::size_t>(conversion)), format, target, kThreads);
}

std::vector<KernelSource> emit_all(const Problem& problem, const Target& target) {
  validate(problem);
  std::vector<KernelSource> sources;
  if (fused_obstacle(problem, target).empty()) {
    for (const int tokens : kTokenClasses) {
      sources.push_back(emit_small_m(problem, choose_config(problem, target, tokens), target));
    }
  }
  for (const SegmentShape& segment : problem.segments) {
    sources.push_back(
        emit_dequantize(*problem.format, problem.dtype, segment.rows, problem.depth, target));
  }
  return sources;
}

}  // namespace fpx
