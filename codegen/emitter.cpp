#include "codegen/emitter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <set>

#include "codegen/choice.h"
#include "codegen/device_headers.h"

namespace fpx {
namespace {

using fmt::arg;

constexpr std::string_view kPreamble = R"(namespace fpx {{
constexpr int kLanes = {lanes};
}}

)";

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

constexpr std::string_view kLinearMembers = R"(
  using Value = {value};
  using Epilogue = {epilogue};
  static constexpr int kDepth = {depth};
  static constexpr int kSegments = {segments};
  static constexpr u32 kBiasMask = {bias_mask:#b};
  FPX_INLINE static constexpr int rows(int segment) {{
    constexpr int kRows[] = {{{rows}}};
    return kRows[segment];
  }}
  static constexpr int kGroup = {group};
  static constexpr int kTokens = {tokens};
  static constexpr int kRowTiles = {row_tiles};
  static constexpr int kWaves = {waves};
  static constexpr int kTokenBytes = {token_bytes};)";

constexpr std::string_view kSmallMMembers = R"(
  static constexpr int kStages = {stages};
  static constexpr int kWaveBytes = {wave_bytes};
  static constexpr bool kYieldsEarly = {yields_early};)";

constexpr std::string_view kTiledMembers = R"(
  static constexpr int kStageSteps = {stage_steps};
  static constexpr int kBufferBytes = {buffer_bytes};
  static constexpr int kPassTokens = {pass_tokens};)";

constexpr std::string_view kDequantizeMembers = R"(
  using Value = {value};
  static constexpr int kRows = {rows};
  static constexpr int kDepth = {depth};
  static constexpr int kRowBytes = {row_bytes};)";

struct Template {
  Kind kind;
  std::string_view header;
  std::string_view function;
  std::string arguments;
  std::string members;
  const MatrixUnit* unit = nullptr;
};

KernelSource instantiate(const Template& kernel, const Problem& problem, const Target& target,
                         int threads) {
  const Format& format = *problem.format;
  const std::string name = fmt::format("fpx_{}_{}", kernel.function, format.name);
  const std::string_view vendor = target.family->vendor == Vendor::amd ? "amd.h" : "nvidia.h";
  const std::string instantiation = fmt::format(
      kInstantiation, arg("exponent_bits", format.layout.element.exponent_bits),
      arg("mantissa_bits", format.layout.element.mantissa_bits),
      arg("block_scale", static_cast<int>(format.layout.block_scale)), arg("format", format.name),
      arg("threads", threads), arg("members", kernel.members), arg("name", name),
      arg("arguments", kernel.arguments), arg("function", kernel.function));
  return {.kind = kernel.kind,
          .problem = problem,
          .name = name,
          .target = target,
          .text = fmt::format(kPreamble, arg("lanes", target.family->hardware.lanes)) +
                  join_device_headers(
                      {vendor, kernel.unit ? kernel.unit->header : vendor, kernel.header}) +
                  instantiation,
          .properties = {{"kernel", std::string(kernel.function)},
                         {"target", target.name},
                         {"format", std::string(format.name)}},
          .launch = {.threads = threads}};
}

void describe_shape(KernelSource& source, Dtype dtype, const std::string& rows, i64 depth) {
  source.properties.emplace_back("dtype", info(dtype).name);
  source.properties.emplace_back("n", rows);
  source.properties.emplace_back("k", std::to_string(depth));
}

// What the two fused kernels share. `members` are the kernel's own.
template <class AnyConfig>
KernelSource emit_linear(Template kernel, const Problem& problem, const AnyConfig& config,
                         const Target& target, i64 blocks, i64 largest_group) {
  std::vector<i64> rows;
  unsigned bias_mask = 0;
  for (const SegmentShape& segment : problem.segments) {
    bias_mask |= static_cast<unsigned>(segment.has_bias) << rows.size();
    rows.push_back(segment.rows);
  }
  const std::string row_list = fmt::to_string(fmt::join(rows, ","));
  const i64 groups = ceil_div(blocks, largest_group);
  const i64 group = ceil_div(blocks, groups);
  kernel.arguments = fmt::format("LinearArguments<{}>", rows.size());
  kernel.members.insert(
      0,
      fmt::format(kLinearMembers, arg("value", info(problem.dtype).device_type),
                  arg("epilogue", info(problem.epilogue).device_type), arg("depth", problem.depth),
                  arg("segments", rows.size()), arg("bias_mask", bias_mask), arg("rows", row_list),
                  arg("group", group), arg("tokens", config.tokens),
                  arg("row_tiles", config.row_tiles), arg("waves", config.waves),
                  arg("token_bytes", token_bytes(problem, config.row_tiles))));

  KernelSource source =
      instantiate(kernel, problem, target, config.waves * target.family->hardware.lanes);
  source.launch.shared_bytes = shared_bytes(problem, config, *kernel.unit);
  source.launch.blocks = group;
  source.launch.groups = groups;
  source.launch.block_tokens = config.tokens;
  source.launch.overlaps_previous = target.family->overlaps_launches;
  describe_shape(source, problem.dtype, row_list, problem.depth);
  source.properties.emplace_back("bias", bias_mask != 0 ? "yes" : "no");
  source.properties.emplace_back("epilogue", info(problem.epilogue).name);
  source.properties.emplace_back("unit", kernel.unit->name);
  source.properties.emplace_back("config", describe(config));
  return source;
}

}  // namespace

KernelSource emit_small_m(const Problem& problem, const Config& config, const Target& target) {
  validate(config, problem, target);
  const std::string members = fmt::format(
      kSmallMMembers, arg("stages", config.stages), arg("yields_early", config.yields_early),
      arg("wave_bytes", wave_bytes(problem, config, unit_for(target, config.tokens))));
  return emit_linear(
      {Kind::small_m, "small_m.h", "small_m", "", members, &unit_for(target, config.tokens)},
      problem, config, target, row_blocks(problem, config.row_tiles), 64);
}

KernelSource emit_tiled(const Problem& problem, const TiledConfig& config, const Target& target) {
  validate(config, problem, target);
  const std::string members =
      fmt::format(kTiledMembers, arg("stage_steps", config.stage_steps),
                  arg("buffer_bytes", buffer_bytes(config, *target.family->unit)),
                  arg("pass_tokens", pass_tokens(problem, config)));
  return emit_linear({Kind::tiled, "tiled.h", "tiled", "", members, target.family->unit}, problem,
                     config, target, row_blocks(problem, config.waves * config.row_tiles), 8);
}

KernelSource emit_dequantize(const Format& format, Dtype dtype, i64 rows, i64 depth,
                             const Target& target) {
  const Problem problem{&format, dtype, depth, SegmentShapes({rows, false})};
  validate(problem);
  constexpr int kTilesPerBlock = 2;
  // The padding is one store of each quarter, which puts neighbouring rows in different banks.
  const int row_bytes = (kTileDepth + 2 * kQuarters) * info(dtype).bytes;
  const Template kernel{
      Kind::dequantize, "dequantize.h", "dequantize", "DequantizeArguments",
      fmt::format(kDequantizeMembers, arg("value", info(dtype).device_type), arg("rows", rows),
                  arg("depth", depth), arg("row_bytes", row_bytes))};

  KernelSource source = instantiate(kernel, problem, target, kTilesPerBlock * kChunks);
  source.launch.shared_bytes = kTilesPerBlock * kTileRows * row_bytes;
  source.launch.blocks = ceil_div(tile_count(rows, depth), kTilesPerBlock);
  source.launch.overlaps_previous = target.family->overlaps_launches;
  describe_shape(source, dtype, std::to_string(rows), depth);
  return source;
}

KernelSource emit_conversion(Conversion conversion, const Format& format, const Target& target) {
  constexpr int kThreads = 256;
  const std::array kernels{Template{Kind::encode, "conversions.h", "encode", "CastArguments", ""},
                           Template{Kind::decode, "conversions.h", "decode", "CastArguments", ""},
                           Template{Kind::pack, "conversions.h", "pack", "PackArguments", ""}};
  return instantiate(kernels.at(static_cast<std::size_t>(conversion)),
                     {&format, Dtype::float32, 0, {}}, target, kThreads);
}

std::vector<KernelSource> emit_all(const Problem& problem, const Target& target) {
  validate(problem);
  std::vector<KernelSource> sources;
  if (fused_obstacle(problem).empty()) {
    std::set<Config> small_m;
    std::set<TiledConfig> tiled;
    for (const i64 tokens : kTokenClasses) {
      for (const Path path : paths(problem, target, tokens)) {
        if (path == Path::small_m) small_m.insert(choose_config(problem, target, tokens));
        if (path == Path::tiled) tiled.insert(choose_tiled_config(problem, target, tokens));
      }
    }
    for (const Config& config : small_m) sources.push_back(emit_small_m(problem, config, target));
    for (const TiledConfig& config : tiled) sources.push_back(emit_tiled(problem, config, target));
  }
  for (const SegmentShape& segment : problem.segments) {
    sources.push_back(
        emit_dequantize(*problem.format, problem.dtype, segment.rows, problem.depth, target));
  }
  return sources;
}

}  // namespace fpx
