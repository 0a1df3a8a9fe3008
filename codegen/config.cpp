#include "codegen/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>

namespace fpx {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxBlockM = 256;
constexpr int kMmaM = 16;  // the most that any instruction takes

bool is_power_of_two(int value) {
  return value > 0 && std::has_single_bit(static_cast<unsigned>(value));
}

int activation_bytes(int tokens, int steps) { return 2 * tokens * steps * kStepK; }

// Mma::kPlanePadding, for each plane that there can be.
int padding(const MatrixUnit& unit) { return unit.cycles == 0 ? 16 * kQuarters : 0; }

// Whether the threads load whole tokens, and all as many.
bool load_evenly(int threads, int tokens, int steps) {
  const int vectors = steps * kStepK / kVectorK;
  return threads % vectors == 0 && tokens % (threads / vectors) == 0;
}

bool can_copy(const TiledConfig& config, const Problem& problem, const MatrixUnit& unit) {
  constexpr int kMaxStages = 8;
  // The loop reads fragments in pairs, and each copy of a block covers a period of the swizzle.
  if (unit.copies == Copies::none || config.copy_stages < 2 || config.copy_stages > kMaxStages ||
      config.stage_steps != 4 || config.waves % 2 != 0) {
    return false;
  }
  if (unit.copies == Copies::cp_async) {
    return !config.ping_pong && problem.size_k * problem.input_bytes() % 16 == 0;
  }
  const Layout layout = problem.layout();
  // The transposition mixes the k of two steps, which must then have one scale.
  const bool mixes_groups = unit.copies == Copies::direct_16 && layout.scales_accumulators() &&
                            layout.group_size < 2 * kStepK;
  return problem.size_k % kTileK == 0 && !mixes_groups && config.block_m % 32 == 0 &&
         (!config.ping_pong || (config.waves == 8 && is_power_of_two(config.block_m)));
}

int staging_bytes(const TiledConfig& config) {
  return std::max(config.copy_stages, 2) * activation_bytes(config.block_m, config.stage_steps);
}

std::string describe_split(int split_k) {
  return split_k == 1 ? "" : fmt::format(" split_k={}", split_k);
}

template <class AnyConfig>
void validate_block(const AnyConfig& config, const Problem& problem, const Target& target,
                    const MatrixUnit& unit, auto has_regular_shape) {
  validate(problem);
  validate(problem.input, target);
  if (const std::string_view obstacle = fused_obstacle(problem); !obstacle.empty()) {
    throw std::invalid_argument(std::string(obstacle));
  }
  if (problem.experts != Experts::none && config.split_k != 1) {
    throw std::invalid_argument("a grouped kernel does not split K");
  }
  const Hardware& hardware = target.family->hardware;
  if (std::min({config.block_m, config.n_tiles, config.waves, config.split_k}) < 1 ||
      config.split_k > std::min<i64>(kMaxSplitK, ceil_div(problem.size_k, kTileK)) ||
      std::max(config.block_m, config.n_tiles) > kMaxBlockM ||
      config.waves > kMaxThreads / hardware.lanes || !has_regular_shape(hardware.lanes) ||
      shared_bytes(problem, config, unit) > hardware.shared_bytes) {
    throw std::invalid_argument(fmt::format("{} does not fit {}", describe(config), target.name));
  }
}

}  // namespace

std::string_view fused_obstacle(const Problem& problem) {
  if (problem.dtype == Dtype::float32) return "float32 activations have no fused GPU kernel";
  const Element element = problem.format->layout.element;
  if (element.exponent_bits > 4 && element.bits() < 8) {
    return "formats of under 8 bits with over four exponent bits have no fused GPU kernel";
  }
  const auto is_too_tall = [](const SegmentShape& shape) { return shape.size_n > kMaxFusedExtent; };
  if (problem.size_k > kMaxFusedExtent || std::ranges::any_of(problem.segments, is_too_tall)) {
    return "N or K over 2^22 has no fused GPU kernel";
  }
  if (problem.input == InputType::int8 && problem.size_k >= 1 << 17) {
    return "with K from 2^17, a sum of int8 products may overflow";
  }
  return problem.storage.is_foreign() ? foreign_obstacle(element, problem.storage) : "";
}

const MatrixUnit& unit_for(const Target& target, int block_m) {
  const Family& family = *target.family;
  return block_m <= family.small_m_unit.max_m ? family.small_m_unit : family.unit;
}

void validate(const SmallMConfig& config, const Problem& problem, const Target& target) {
  if (problem.input != InputType::same) {
    throw std::invalid_argument("the small-M kernel takes no 8-bit activations");
  }
  validate_block(config, problem, target, unit_for(target, config.block_m), [&](int lanes) {
    return config.stages >= 1 && is_power_of_two(config.block_m) &&
           load_evenly(lanes, config.block_m, kSteps) && (!problem.norm || config.split_k == 1) &&
           config.waves * lanes >= config.n_tiles * kTileN;
  });
}

void validate(const TiledConfig& config, const Problem& problem, const Target& target) {
  if (problem.storage.is_foreign() || problem.norm) {
    throw std::invalid_argument("the tiled kernel reads only our own layout, and has no norm");
  }
  validate_block(config, problem, target, tiled_unit(target, problem.input),
                 [&](int) { return is_regular(config, problem, target); });
}

bool is_regular(const TiledConfig& config, const Problem& problem, const Target& target) {
  const MatrixUnit& unit = tiled_unit(target, problem.input);
  const int lanes = target.family->hardware.lanes;
  const int steps = config.stage_steps;
  return is_power_of_two(steps) && steps >= unit.fewest_stage_steps &&
         steps <= kSteps * problem.input_bytes() / 2 && config.block_m % kMmaM == 0 &&
         is_power_of_two(config.n_tiles) && config.n_tiles * kTileN <= kVectorK * lanes &&
         load_evenly(config.waves * lanes, config.block_m, steps) &&
         (config.copy_stages == 0 ? !config.ping_pong : can_copy(config, problem, unit));
}

std::string describe(const SmallMConfig& config) {
  return fmt::format("block_m={} n_tiles={} waves={} stages={}{}{}", config.block_m, config.n_tiles,
                     config.waves, config.stages, describe_split(config.split_k),
                     config.early_pdl ? " early_pdl" : "");
}

std::string describe(const TiledConfig& config) {
  return fmt::format(
      "block_m={} n_tiles={} waves={} stage_steps={}{}{}{}", config.block_m, config.n_tiles,
      config.waves, config.stage_steps,
      config.copy_stages == 0 ? "" : fmt::format(" copy_stages={}", config.copy_stages),
      config.ping_pong ? " ping_pong=1" : "", describe_split(config.split_k));
}

int register_limit(const Problem& problem, const SmallMConfig& config, const Target& target) {
  constexpr int kMostHeldBytes = 3 * 1024;  // of the tiles that a wave has in flight
  const Layout layout = problem.layout();
  const int tiles = config.stages * config.n_tiles * info(problem.epilogue).operands;
  const bool has_few_params =
      !layout.has_groups() || (layout.element.bits() <= 4 && layout.zero_kind != ZeroKind::offset &&
                               layout.tile_bytes() - layout.scales_offset(0) <= 128);
  const bool is_light = config.block_m <= 2 && tiles * layout.tile_bytes() <= kMostHeldBytes &&
                        has_few_params && problem.size_k % 8 == 0 && !problem.storage.is_foreign();
  if (!is_light || !target.family->was_timed) return 0;
  if (layout.zero_kind != ZeroKind::none || layout.is_nested()) return 80;
  return problem.norm ? 72 : 64;
}

int pair_table_bytes(const Problem& problem, const Target& target) {
  const bool pays = problem.layout().element.is_table() && target.family->was_timed;
  return pays ? kTableSize * kTableSize * 4 * target.family->hardware.lanes : 0;
}

int token_bytes(const Problem& problem, int n_tiles) {
  // The padding puts the same row of neighbouring tokens in different banks.
  return 4 * info(problem.epilogue).operands * n_tiles * kTileN + 16;
}

int wave_bytes(const Problem& problem, const SmallMConfig& config, const MatrixUnit& unit) {
  return std::max(activation_bytes(config.block_m, kSteps) + padding(unit),
                  config.block_m * token_bytes(problem, config.n_tiles));
}

int shared_bytes(const Problem& problem, const SmallMConfig& config, const MatrixUnit& unit) {
  const int normalized_token = problem.norm ? 2 * static_cast<int>(problem.size_k) : 0;
  return config.waves * wave_bytes(problem, config, unit) + normalized_token;
}

int tail_m(const TiledConfig& config, const Problem& problem, const Target& target) {
  const auto has_loop = [&](int tokens) {
    TiledConfig shorter = config;
    shorter.block_m = tokens;
    return is_regular(shorter, problem, target);
  };
  const int quarter = config.block_m / 4;
  if (!has_loop(2 * quarter)) return config.block_m;
  return has_loop(quarter) && has_loop(3 * quarter) ? quarter : 2 * quarter;
}

bool copies_weights(const TiledConfig& config, const MatrixUnit& unit) {
  return config.copy_stages > 0 && unit.copies == Copies::cp_async;
}

int buffer_bytes(const TiledConfig& config, const MatrixUnit& unit) {
  return activation_bytes(config.block_m, config.stage_steps) + padding(unit);
}

int pass_m(const Problem& problem, const TiledConfig& config) {
  int tokens = std::gcd(config.block_m, 4 * kMmaM);
  while (tokens > kMmaM &&
         config.waves * tokens * token_bytes(problem, config.n_tiles) > staging_bytes(config)) {
    tokens /= 2;
  }
  return tokens;
}

int shared_bytes(const Problem& problem, const TiledConfig& config, const MatrixUnit& unit) {
  int staged = std::max(config.copy_stages, 2) * buffer_bytes(config, unit);
  if (copies_weights(config, unit)) {
    constexpr int kLineBytes = 128;
    const int parts = kSteps * problem.input_bytes() / 2 / config.stage_steps;
    const i64 tiles = ceil_div(config.copy_stages - 1, parts) * config.waves * config.n_tiles *
                      info(problem.epilogue).operands;
    staged +=
        static_cast<int>(tiles * ceil_div(problem.layout().tile_bytes(), kLineBytes) * kLineBytes);
  }
  return std::max(staged,
                  config.waves * pass_m(problem, config) * token_bytes(problem, config.n_tiles));
}

}  // namespace fpx
