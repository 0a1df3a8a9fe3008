#include "codegen/choice.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "codegen/warpgroup.h"

namespace fpx {
namespace {

constexpr int kLaneRegisters = 255;
constexpr double kNever = std::numeric_limits<double>::infinity();

// Two instructions for each pair of weights and each token soon fill the instruction cache.
bool multiplies_in_float32(const Problem& problem, const Target& target) {
  return target.family->unit->cycles == 0 && problem.dtype == Dtype::bfloat16;
}

int max_block_tokens(const Problem& problem, const Target& target) {
  return multiplies_in_float32(problem, target) ? 8 : target.family->unit->max_tokens;
}

// That a lane needs for the codes of one tile.
int code_registers(const Problem& problem, const MatrixUnit& unit) {
  const unsigned bits = problem.format->layout.element.bits();
  // Each plane's loads hold two rows, and the bits of other tiles.
  if (problem.storage.packing == Packing::torchao_fpx) {
    return 8 * std::popcount(bits) * unit.lane_quarters;
  }
  // Narrower codes take as many once they are unpacked.
  return static_cast<int>(std::max(bits, 6U)) * unit.lane_rows * unit.lane_quarters;
}

// And for its block scales and shifts.
int term_registers(const Problem& problem, const MatrixUnit& unit) {
  const Layout layout = problem.layout();
  if (!problem.storage.is_foreign()) {
    return static_cast<int>(
        ceil_div(i64{unit.lane_rows} * (layout.tile_bytes() - layout.block_scale_offset(0)),
                 i64{4} * kTileRows));
  }
  const int numbers = layout.scales_weights() ? 2 * unit.lane_quarters : layout.groups();
  return unit.lane_rows * numbers *
         (problem.storage.block_scales.exists() + problem.storage.shifts.exists());
}

// Sets of accumulators, for each that a plain linear has.
int accumulator_sets(const Problem& problem) {
  const Layout layout = problem.layout();
  return info(problem.epilogue).operands *
         (1 + layout.scales_sums() + (layout.shift == Shift::offset));
}

int estimate_registers(const Problem& problem, const Config& config, const Target& target) {
  if (const int limit = register_limit(problem, config, target); limit != 0) return limit;
  const MatrixUnit& unit = unit_for(target, config.tokens);
  const int lanes = target.family->hardware.lanes;
  const int operands = info(problem.epilogue).operands;
  const int weights = code_registers(problem, unit) * 4 / 3 + term_registers(problem, unit);
  // With no 16-byte loads, an activation arrives in a register of its own.
  const int activations = (problem.depth % 8 == 0 ? 96 : 160) * config.tokens;
  const int group_sums = (accumulator_sets(problem) - operands) * config.row_tiles * kTileRows *
                         std::max(config.tokens, 8);
  return 40 + weights * config.row_tiles * operands * config.stages +
         (activations + group_sums) / lanes;
}

// When the busiest compute unit finishes, in the time that it takes to read one tile. The constants
// were fitted to benchmarks/tune.py on an H100.
double estimate_time(const Problem& problem, const Config& config, const Target& target) {
  constexpr double kTokensPerTile = 16;  // whose activations cost as much as a tile
  constexpr double kLoadLatency = 2;
  constexpr double kStartAndFinish = 8;

  const Hardware& hardware = target.family->hardware;
  const int registers = estimate_registers(problem, config, target);
  const int shared = shared_bytes(problem, config, unit_for(target, config.tokens));
  const int resident = std::min(hardware.registers / (registers * hardware.lanes * config.waves),
                                hardware.unit_shared_bytes / shared);
  // Spills are ruled out with room to spare where no timing would show them.
  const int sums = config.row_tiles * kTileRows * config.tokens / hardware.lanes;
  const int reserve = target.family->was_timed ? 0 : 24 + sums * info(problem.epilogue).operands;
  if (registers + reserve > kLaneRegisters || shared > hardware.shared_bytes || resident == 0)
    return kNever;

  const i64 blocks = ceil_div(row_blocks(problem, config.row_tiles), hardware.compute_units);
  const auto rounds =
      static_cast<double>(ceil_div(ceil_div(problem.depth, kTileDepth), config.waves));
  const double reads =
      config.row_tiles * info(problem.epilogue).operands + config.tokens / kTokensPerTile;
  // Small blocks come and go so freely that only the last ones' waits show.
  const bool is_small = config.tokens <= 4 && !problem.storage.is_foreign();
  const double waits =
      std::min(static_cast<double>(ceil_div(blocks, resident)), is_small ? 1.6 : kNever);
  return static_cast<double>(blocks) * rounds * config.waves * reads +
         waits * (rounds * kLoadLatency / config.stages + kStartAndFinish);
}

// When the busiest compute unit finishes, in the time that it takes to multiply one row and token.
double estimate_time(const Problem& problem, const TiledConfig& config, const Target& target,
                     i64 tokens) {
  constexpr double kDecodingTokens = 24;  // that take as long to multiply as a weight to decode
  constexpr double kStagingRows = 32;     // and as an activation to stage

  const int tiles = config.waves * config.row_tiles;
  const i64 blocks = row_blocks(problem, tiles) * ceil_div(tokens, config.tokens);
  const double rows = tiles * kTileRows * info(problem.epilogue).operands;
  return static_cast<double>(ceil_div(blocks, target.family->hardware.compute_units)) *
         (rows + kStagingRows) * (config.tokens + kDecodingTokens);
}

}  // namespace

std::string_view name_of(Path path) {
  constexpr std::array<std::string_view, 4> kNames{"small_m", "tiled", "warpgroup", "vendor_gemm"};
  return kNames.at(static_cast<std::size_t>(path));
}

std::vector<Path> paths(const Problem& problem, const Target& target, i64 tokens) {
  if (!fused_obstacle(problem).empty()) return {Path::vendor_gemm};
  const bool has_warpgroups = warpgroup_obstacle(problem, target).empty();
  if (problem.input != InputType::same) {
    return {has_warpgroups ? Path::warpgroup : Path::tiled, Path::vendor_gemm};
  }
  // The small-M kernel reads the weight once for each block of tokens.
  const i64 reads = ceil_div(token_class(tokens), max_block_tokens(problem, target));
  if (problem.storage.is_foreign()) {
    if (reads <= 2) return {Path::small_m, Path::vendor_gemm};
    if (reads <= 8) return {Path::vendor_gemm, Path::small_m};
    return {Path::vendor_gemm};
  }
  if (reads == 1) return {Path::small_m, Path::vendor_gemm};
  if (has_warpgroups && reads == 2) return {Path::warpgroup, Path::small_m, Path::vendor_gemm};
  if (has_warpgroups) return {Path::warpgroup, Path::vendor_gemm};
  if (reads == 2) return {Path::small_m, Path::tiled, Path::vendor_gemm};
  if (reads <= 8) return {Path::vendor_gemm, Path::tiled, Path::small_m};
  return {Path::vendor_gemm, Path::tiled};
}

std::vector<Config> small_m_configs(const Problem& problem, const Target& target, i64 tokens) {
  const Family& family = *target.family;
  // A wave's load of activations covers a token with each 16 lanes.
  const auto block_tokens = static_cast<int>(std::clamp<i64>(
      token_class(tokens), family.hardware.lanes / 16, max_block_tokens(problem, target)));
  // With fewer tokens, the next kernel's waiting blocks would take places that this one can use.
  const bool yields_early = family.overlaps_launches && block_tokens >= 16;
  // More rows only pay by sharing activations, which matters little without a matrix unit.
  const int useful_tiles = family.unit->cycles == 0 ? 1 : std::clamp(block_tokens / 4, 1, 4);
  const int most_tiles = useful_tiles / info(problem.epilogue).operands;

  const auto time = [&](const Config& config) { return estimate_time(problem, config, target); };
  std::vector<Config> configs;
  const auto consider = [&](const Config& config) {
    if (time(config) == kNever || std::ranges::count(configs, config) > 0) return;
    configs.insert(std::ranges::upper_bound(configs, time(config), {}, time), config);
  };
  consider({block_tokens, 1, 2, 2, yields_early});
  for (int row_tiles = std::max(most_tiles, 1); row_tiles >= 1; --row_tiles) {
    for (const int waves : {2, 4, 8}) {
      // One stage counts on other waves to hide each load, which only a timing can confirm.
      for (int stages = 2; stages >= (family.was_timed ? 1 : 2); --stages) {
        consider({block_tokens, row_tiles, waves, stages, yields_early});
      }
    }
  }
  if (!configs.empty()) return configs;
  if (block_tokens > 8) return small_m_configs(problem, target, block_tokens / 2);
  return {{block_tokens, 1, 2, 1, yields_early}};
}

Config choose_config(const Problem& problem, const Target& target, i64 tokens) {
  return small_m_configs(problem, target, tokens).front();
}

std::vector<TiledConfig> tiled_configs(const Problem& problem, const Target& target) {
  std::vector<TiledConfig> configs;
  for (TiledConfig config : target.family->unit->tiled) {
    if (multiplies_in_float32(problem, target) && config.tokens > 16) continue;
    // Each further set of accumulators takes the place of some, and so does a scale a step.
    const Layout layout = problem.layout();
    const bool has_many_terms = layout.scales_sums() && layout.groups() == kSteps;
    for (int sets = accumulator_sets(problem) << has_many_terms; sets > 1; sets = (sets + 1) / 2) {
      const int threads = config.waves * target.family->hardware.lanes;
      const int tokens_a_load = threads * kPieceDepth / (config.stage_steps * kStepDepth);
      if (config.row_tiles > 1) {
        config.row_tiles /= 2;
      } else if (config.tokens > (sets == 2 ? 64 : 32) &&
                 config.tokens / 2 % std::max(tokens_a_load, 16) == 0) {
        config.tokens /= 2;
      }
    }
    configs.push_back(config);
  }
  return configs;
}

TiledConfig choose_tiled_config(const Problem& problem, const Target& target, i64 tokens) {
  return std::ranges::min(tiled_configs(problem, target), {}, [&](const TiledConfig& config) {
    return estimate_time(problem, config, target, token_class(tokens));
  });
}

}  // namespace fpx
