#include "codegen/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>

namespace fpx {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxBlockTokens = 256;
constexpr int kMatrixTokens = 16;  // the most that any instruction takes

bool is_power_of_two(int value) {
  return value > 0 && std::has_single_bit(static_cast<unsigned>(value));
}

int activation_bytes(int tokens, int steps) { return 2 * tokens * steps * kStepDepth; }

// Matrix::kPlanePadding, for each plane that there can be.
int padding(const MatrixUnit& unit) { return unit.cycles == 0 ? 16 * kQuarters : 0; }

// Whether the threads load whole tokens, and all as many.
bool load_evenly(int threads, int tokens, int steps) {
  const int pieces = steps * kStepDepth / kPieceDepth;
  return threads % pieces == 0 && tokens % (threads / pieces) == 0;
}

template <class AnyConfig>
void validate_block(const AnyConfig& config, const Problem& problem, const Target& target,
                    const MatrixUnit& unit, auto is_regular) {
  validate(problem);
  validate(problem.input, target);
  if (const std::string_view obstacle = fused_obstacle(problem); !obstacle.empty()) {
    throw std::invalid_argument(std::string(obstacle));
  }
  const Hardware& hardware = target.family->hardware;
  if (std::min({config.tokens, config.row_tiles, config.waves}) < 1 ||
      std::max(config.tokens, config.row_tiles) > kMaxBlockTokens ||
      config.waves > kMaxThreads / hardware.lanes || !is_regular(hardware.lanes) ||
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
  const auto is_too_tall = [](const SegmentShape& shape) { return shape.rows > kMaxFusedExtent; };
  if (problem.depth > kMaxFusedExtent || std::ranges::any_of(problem.segments, is_too_tall)) {
    return "N or K over 2^22 has no fused GPU kernel";
  }
  if (problem.input == InputType::int8 && problem.depth >= 1 << 17) {
    return "with K from 2^17, a sum of int8 products may overflow";
  }
  return problem.storage.is_foreign() ? foreign_obstacle(element, problem.storage) : "";
}

const MatrixUnit& unit_for(const Target& target, int block_tokens) {
  const Family& family = *target.family;
  const MatrixUnit* const few = family.few_token_unit;
  return few && block_tokens <= few->max_tokens ? *few : *family.unit;
}

void validate(const Config& config, const Problem& problem, const Target& target) {
  if (problem.input != InputType::same) {
    throw std::invalid_argument("the small-M kernel takes no 8-bit activations");
  }
  validate_block(config, problem, target, unit_for(target, config.tokens), [&](int lanes) {
    return config.stages >= 1 && is_power_of_two(config.tokens) &&
           load_evenly(lanes, config.tokens, kSteps) &&
           config.waves * lanes >= config.row_tiles * kTileRows;
  });
}

void validate(const TiledConfig& config, const Problem& problem, const Target& target) {
  if (problem.storage.is_foreign()) {
    throw std::invalid_argument("the tiled kernel reads only our own layout");
  }
  validate_block(config, problem, target, *target.family->unit, [&](int lanes) {
    const int steps = config.stage_steps;
    return is_power_of_two(steps) && steps >= 2 && steps <= kSteps * problem.input_bytes() / 2 &&
           config.tokens % kMatrixTokens == 0 && is_power_of_two(config.row_tiles) &&
           config.row_tiles * kTileRows <= kPieceDepth * lanes &&
           load_evenly(config.waves * lanes, config.tokens, steps);
  });
}

std::string describe(const Config& config) {
  return fmt::format("tokens={} row_tiles={} waves={} stages={}{}", config.tokens, config.row_tiles,
                     config.waves, config.stages, config.yields_early ? " early" : "");
}

std::string describe(const TiledConfig& config) {
  return fmt::format("tokens={} row_tiles={} waves={} stage_steps={}", config.tokens,
                     config.row_tiles, config.waves, config.stage_steps);
}

int register_limit(const Problem& problem, const Config& config, const Target& target) {
  constexpr int kMostHeldBytes = 3 * 1024;  // of the tiles that a wave has asked for
  const Layout layout = problem.layout();
  const int tiles = config.stages * config.row_tiles * info(problem.epilogue).operands;
  const bool has_few_terms =
      !layout.has_groups() || (layout.element.bits() <= 4 && layout.shift != Shift::offset &&
                               layout.tile_bytes() - layout.block_scale_offset(0) <= 128);
  const bool is_light = config.tokens <= 2 && tiles * layout.tile_bytes() <= kMostHeldBytes &&
                        has_few_terms && problem.depth % 8 == 0 && !problem.storage.is_foreign();
  return is_light && target.family->was_timed ? 64 : 0;
}

int token_bytes(const Problem& problem, int row_tiles) {
  // The padding puts the same row of neighbouring tokens in different banks.
  return 4 * info(problem.epilogue).operands * row_tiles * kTileRows + 16;
}

int wave_bytes(const Problem& problem, const Config& config, const MatrixUnit& unit) {
  return std::max(activation_bytes(config.tokens, kSteps) + padding(unit),
                  config.tokens * token_bytes(problem, config.row_tiles));
}

int shared_bytes(const Problem& problem, const Config& config, const MatrixUnit& unit) {
  return config.waves * wave_bytes(problem, config, unit);
}

int buffer_bytes(const TiledConfig& config, const MatrixUnit& unit) {
  return activation_bytes(config.tokens, config.stage_steps) + padding(unit);
}

int pass_tokens(const Problem& problem, const TiledConfig& config) {
  int tokens = std::gcd(config.tokens, 4 * kMatrixTokens);
  while (tokens > kMatrixTokens && config.waves * tokens * token_bytes(problem, config.row_tiles) >
                                       2 * activation_bytes(config.tokens, config.stage_steps)) {
    tokens /= 2;
  }
  return tokens;
}

int shared_bytes(const Problem& problem, const TiledConfig& config, const MatrixUnit& unit) {
  return std::max(2 * buffer_bytes(config, unit), config.waves * pass_tokens(problem, config) *
                                                      token_bytes(problem, config.row_tiles));
}

}  // namespace fpx
