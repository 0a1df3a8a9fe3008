// The shapes of the fused kernels' blocks, and the shared memory that they take.
#pragma once

#include <compare>
#include <string>
#include <string_view>

#include "codegen/problem.h"
#include "codegen/target.h"

namespace fpx {

// The shape of the small-M kernel's blocks.
struct Config {
  int tokens;     // rows of x
  int row_tiles;  // tiles of 16 output rows
  int waves;      // which split K
  int stages;     // tiles of K that a wave holds or has asked for
  // Where launches overlap, whether the next kernel may start as this one does, not as it ends.
  bool yields_early;

  auto operator<=>(const Config&) const = default;
};

// Of N, K and the stride of x. A block reaches its activations by 32-bit offsets.
constexpr i64 kMaxFusedExtent = i64{1} << 22;

// Why the problem has no fused kernel at any M. Empty when it has one.
std::string_view fused_obstacle(const Problem& problem);

const MatrixUnit& unit_for(const Target& target, int block_tokens);

// Throw std::invalid_argument unless the kernel can be built and launched with this config.
void validate(const Config& config, const Problem& problem, const Target& target);
void validate(const TiledConfig& config, const Problem& problem, const Target& target);

std::string describe(const Config& config);
std::string describe(const TiledConfig& config);

// The registers that a lane must make do with, or 0. Left alone, NVRTC takes a few more for some
// formats, and then a quarter fewer waves are resident.
int register_limit(const Problem& problem, const Config& config, const Target& target);

// One token's sums, of one wave.
int token_bytes(const Problem& problem, int row_tiles);

int wave_bytes(const Problem& problem, const Config& config, const MatrixUnit& unit);
int shared_bytes(const Problem& problem, const Config& config, const MatrixUnit& unit);

int buffer_bytes(const TiledConfig& config, const MatrixUnit& unit);
// The tokens whose sums take the buffers' place at one time.
int pass_tokens(const Problem& problem, const TiledConfig& config);
int shared_bytes(const Problem& problem, const TiledConfig& config, const MatrixUnit& unit);

}  // namespace fpx
