#include "codegen/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

namespace fpx {

std::string_view fused_obstacle(const Problem& problem, const Target& target) {
  if (!target.family->has_matrix_unit) return "this GPU family has no fused kernel";
  if (problem.dtype == Dtype::float32) return "float32 activations have no fused GPU kernel";
  if (problem.format->layout.element.exponent_bits > 4) {
    return "formats with over four exponent bits have no fused GPU kernel";
  }
  if (problem.depth > kMaxFusedStride) return "K is too large for the fused GPU kernel";
  return {};
}

void validate(const Config& config, const Problem& problem, const Target& target) {
  const int threads = config.waves * target.family->lanes;
  if (std::min({config.tokens, config.row_tiles, config.waves, config.stages}) < 1 ||
      threads > 1024 || threads < config.row_tiles * kTileRows ||
      shared_bytes(problem, config) > target.family->shared_bytes) {
    throw std::invalid_argument(fmt::format("{} does not fit {}", describe(config), target.name));
  }
}

std::string describe(const Config& config) {
  return fmt::format("tokens={} row_tiles={} waves={} stages={}{}", config.tokens, config.row_tiles,
                     config.waves, config.stages, config.yields_early ? " early" : "");
}

int token_bytes(const Problem& problem, const Config& config) {
  const int sums = info(problem.epilogue).operands * config.row_tiles * kTileRows;
  // The padding puts the same k of eight tokens in different banks.
  return std::max(2 * kTileDepth, 4 * sums) + 16;
}

int shared_bytes(const Problem& problem, const Config& config) {
  return config.waves * config.tokens * token_bytes(problem, config);
}

}  // namespace fpx
