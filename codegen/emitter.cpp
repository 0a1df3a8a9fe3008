#include "codegen/emitter.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "codegen/instantiate.h"

namespace fpx {
namespace {

using fmt::arg;

constexpr std::string_view kLinearMembers = R"(
  using Input = {input};
  static constexpr bool kRoundsWeights = {rounds_weights};
  static constexpr bool kHasLowRank = {has_low_rank};
  static constexpr int kK = {size_k};
  static constexpr int kSegments = {segments};
  static constexpr u32 kBiasMask = {bias_mask:#b};
  FPX_INLINE static constexpr int size_n(int segment) {{
    constexpr int kN[] = {{{size_n}}};
    return kN[segment];
  }}
  static constexpr bool kIsBoundByDecoding = {is_bound_by_decoding};
  static constexpr int kStaggerTiles = {stagger_tiles};
  static constexpr int kNBlocks = {n_blocks};
  static constexpr int kRasterN = {raster_n};
  static constexpr int kSplitK = {split_k};
  static constexpr int kBlockM = {block_m};
  static constexpr int kNTiles = {n_tiles};
  static constexpr int kWaves = {waves};
  template <int kBlockN>
  using Block = {block}<Spec, kBlockN>;)";

constexpr std::string_view kSmallMMembers = R"(
  static constexpr int kStages = {stages};
  static constexpr int kTokenBytes = {token_bytes};
  static constexpr int kWaveBytes = {wave_bytes};
  static constexpr bool kEarlyPdl = {early_pdl};)";

constexpr std::string_view kTiledMembers = R"(
  static constexpr int kStageSteps = {stage_steps};
  static constexpr int kTokenBytes = {token_bytes};
  static constexpr int kBufferBytes = {buffer_bytes};
  static constexpr int kPassM = {pass_m};
  static constexpr int kCopyStages = {copy_stages};
  static constexpr u32 kChiplets = {chiplets};
  using Weights = {weights}<Spec>;
  using Loop = {loop}<Spec>;)";

constexpr std::string_view kWarpgroupMembers = R"(
  static constexpr int kStages = {stages};
  static constexpr int kTokenBytes = {token_bytes};
  static constexpr int kPassM = {pass_m};
  static constexpr int kAreaBytes = {area_bytes};
  static constexpr int kBatchSlices = {batch_slices};
  static constexpr int kPingPongTiles = {ping_pong_tiles};
  static constexpr int kConsumerRegisters = {registers};
  static constexpr int kProducerRegisters = {producer_registers};{wgmma})";

// A struct that the tiled kernel is put together from.
struct Part {
  std::string_view type;
  std::string_view header;
};

constexpr Part kRegisterLoop{"RegisterLoop", "kernels/tiled/register_loop.h"};
constexpr Part kCopyLoop{"CopyLoop", "kernels/tiled/copy_loop.h"};
constexpr Part kPingPongLoop{"PingPongLoop", "kernels/tiled/ping_pong_loop.h"};
constexpr Part kRegisterWeights{"RegisterWeights", "kernels/tiled/register_weights.h"};
constexpr Part kSharedWeights{"SharedWeights", "kernels/tiled/shared_weights.h"};

// What the fused kernels share. `members` are the kernel's own.
template <class AnyConfig>
KernelSource emit_linear(Template kernel, const Problem& problem, const AnyConfig& config,
                         const Target& target, int block_tiles, i64 max_raster_n, int shared) {
  const i64 blocks = n_blocks(problem, block_tiles);
  std::vector<i64> size_n;
  unsigned bias_mask = 0;
  for (const SegmentShape& segment : problem.segments) {
    bias_mask |= static_cast<unsigned>(segment.has_bias) << size_n.size();
    size_n.push_back(segment.size_n);
  }
  const std::string row_list = fmt::to_string(fmt::join(size_n, ","));
  const i64 blocks_y = ceil_div(blocks, max_raster_n);
  const i64 raster_n = ceil_div(blocks, blocks_y);
  // Warpgroup blocks add their splits inside a cluster, and need no scratch memory.
  const bool has_warpgroups = kernel.kind == Kind::warpgroup;
  const bool has_partials = config.split_k > 1 && !has_warpgroups;
  const bool is_tiled = kernel.kind == Kind::tiled;
  // NVIDIA's GPUs hash addresses to channels, and have no such cliff.
  const bool has_cliff = target.family->vendor == Vendor::amd && problem.size_k % 2048 == 0;
  kernel.has_pair_table = !is_tiled && pair_table_bytes(problem, target) > 0;
  const bool has_experts = problem.experts != Experts::none;
  const std::string_view arguments = has_partials ? "SplitK" : "Linear";
  kernel.arguments =
      fmt::format("{}Arguments<{}>", has_experts ? "Experts" : arguments, size_n.size());
  kernel.members.insert(
      0, output_members(problem) +
             fmt::format(
                 kLinearMembers, arg("input", info(problem.input).device_type),
                 arg("rounds_weights", kernel.rounds_weights), arg("size_k", problem.size_k),
                 arg("segments", size_n.size()), arg("bias_mask", bias_mask),
                 arg("size_n", row_list), arg("has_low_rank", problem.has_low_rank),
                 arg("is_bound_by_decoding", !is_tiled), arg("stagger_tiles", has_cliff ? 8 : 1),
                 arg("n_blocks", blocks), arg("raster_n", raster_n), arg("split_k", config.split_k),
                 arg("block_m", config.block_m), arg("n_tiles", config.n_tiles),
                 arg("waves", config.waves),
                 arg("block", has_experts ? "ExpertBlock" : "OutputBlock")));

  const int waves = config.waves + (has_warpgroups ? kWarpgroupWaves : 0);
  KernelSource source = instantiate(kernel, problem, target, waves * target.family->hardware.lanes);
  source.launch.shared_bytes = shared;
  const i64 partial_bytes =
      i64{sizeof(float)} * block_tiles * kTileN * info(problem.epilogue).operands * config.split_k;
  source.launch.split_k = has_partials ? config.split_k : 1;
  source.launch.blocks = is_tiled ? blocks : raster_n;
  source.launch.blocks_y = is_tiled ? 1 : blocks_y * source.launch.split_k;
  source.launch.partial_bytes = is_tiled ? partial_bytes : blocks * partial_bytes;
  source.launch.round_tiles = is_tiled ? target.family->hardware.compute_units : 0;
  source.launch.block_m = problem.norm ? 1 : config.block_m;
  source.launch.uses_pdl = target.family->has_pdl;
  source.properties.emplace_back("dtype", info(problem.dtype).name);
  source.properties.emplace_back("n", row_list);
  source.properties.emplace_back("k", std::to_string(problem.size_k));
  source.properties.emplace_back("bias", bias_mask != 0 ? "yes" : "no");
  describe_epilogue(source);
  if (problem.has_low_rank) source.properties.emplace_back("low_rank", "yes");
  if (has_experts) source.properties.emplace_back("experts", "yes");
  describe_input(source);
  describe_norm(source);
  source.properties.emplace_back("unit", has_warpgroups ? "wgmma" : kernel.unit->name);
  source.properties.emplace_back("config", describe(config));
  return source;
}

}  // namespace

KernelSource emit_small_m(const Problem& problem, const SmallMConfig& config,
                          const Target& target) {
  validate(config, problem, target);
  const std::string members =
      fmt::format(
          kSmallMMembers, arg("stages", config.stages), arg("early_pdl", config.early_pdl),
          arg("token_bytes", token_bytes(problem, config.n_tiles)),
          arg("wave_bytes", wave_bytes(problem, config, unit_for(target, config.block_m)))) +
      norm_members(problem.norm);
  const Hardware& hardware = target.family->hardware;
  const int block_registers =
      register_limit(problem, config, target) * hardware.lanes * config.waves;
  return emit_linear(
      {Kind::small_m,
       problem.experts == Experts::none ? "kernels/small_m.h" : "kernels/grouped_small_m.h", "",
       members, &unit_for(target, config.block_m),
       block_registers == 0 ? 0 : hardware.registers / block_registers},
      problem, config, target, config.n_tiles, 64,
      shared_bytes(problem, config, unit_for(target, config.block_m)));
}

KernelSource emit_tiled(const Problem& problem, const TiledConfig& config, const Target& target) {
  validate(config, problem, target);
  const MatrixUnit& unit = tiled_unit(target, problem.input);
  const Part copying_loop = config.ping_pong ? kPingPongLoop : kCopyLoop;
  const Part loop = config.copy_stages == 0 ? kRegisterLoop : copying_loop;
  const Part weights = copies_weights(config, unit) ? kSharedWeights : kRegisterWeights;
  const std::string members = fmt::format(
      kTiledMembers, arg("stage_steps", config.stage_steps),
      arg("token_bytes", token_bytes(problem, config.n_tiles)),
      arg("buffer_bytes", buffer_bytes(config, unit)), arg("pass_m", pass_m(problem, config)),
      arg("copy_stages", config.copy_stages), arg("chiplets", target.family->hardware.chiplets),
      arg("weights", weights.type), arg("loop", loop.type));
  Template kernel{Kind::tiled, "kernels/tiled/tiled.h", "", members, &unit};
  kernel.parts = {weights.header, loop.header};
  if (problem.experts != Experts::none) {
    kernel.header = "kernels/tiled/grouped.h";
    kernel.members +=
        fmt::format("\n  static constexpr int kTailM = {};", tail_m(config, problem, target));
  }
  return emit_linear(kernel, problem, config, target, config.waves * config.n_tiles, 8,
                     shared_bytes(problem, config, unit));
}

KernelSource emit_warpgroup(const Problem& problem, const WarpgroupConfig& config,
                            const Target& target) {
  validate(config, problem, target);
  const WarpgroupResources has = resources(config, problem, target);
  const int block_tiles = config.waves * config.n_tiles;
  const std::string members = fmt::format(
      kWarpgroupMembers, arg("stages", has.stages), arg("token_bytes", has.token_bytes),
      arg("pass_m", has.pass_m), arg("area_bytes", has.area_bytes),
      arg("batch_slices", has.batch_slices), arg("ping_pong_tiles", has.ping_pong_tiles),
      arg("registers", has.registers), arg("producer_registers", has.producer_registers),
      arg("wgmma", spell_wgmma(problem, config.block_m)));
  KernelSource source =
      emit_linear({Kind::warpgroup, "kernels/hopper/warpgroup.h", "", members, &target.family->unit,
                   has.resident_blocks, config.split_k, has.rounds_weights},
                  problem, config, target, block_tiles, 16, has.shared_bytes);
  source.launch.blocks = n_blocks(problem, block_tiles) * config.split_k;
  source.launch.blocks_y = 1;
  source.launch.resident_blocks = config.split_k == 1 ? has.resident_blocks : 0;
  // Narrow codes decode hardly faster than they arrive, so a last round of few blocks would leave
  // memory idle. With wider codes or longer products, it is quicker to use every compute unit.
  source.launch.shrinks_grid =
      has.resident_blocks == 1 && problem.layout().element.bits() <= 4 && config.block_m <= 64;
  source.launch.tensor_map_k = problem.size_k;
  source.launch.input_bytes = problem.input_bytes();
  return source;
}

}  // namespace fpx
