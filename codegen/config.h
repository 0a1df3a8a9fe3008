// The shapes of the fused kernels' blocks, and the shared memory that they take.
#pragma once

#include <compare>
#include <string>
#include <string_view>

#include "codegen/problem.h"
#include "codegen/target.h"

namespace fpx {

// The shape of the small-M kernel's blocks.
struct SmallMConfig {
  int block_m;  // tokens
  int n_tiles;  // tiles of 16 output rows
  int waves;    // they split K
  int stages;   // the K tiles that a wave holds or has in flight
  // Whether programmatic dependent launch is triggered at the kernel's start, and not at its end.
  bool early_pdl;
  int split_k = 1;  // the blocks that share an output tile

  auto operator<=>(const SmallMConfig&) const = default;
};

constexpr int kMaxSplitK = 16;

// Of N, K and the stride of x. A block reaches its activations by 32-bit offsets.
constexpr i64 kMaxFusedExtent = i64{1} << 22;

// A fused kernel decodes the weights inside the GEMM. This says why the problem has none at any M,
// or is empty.
std::string_view fused_obstacle(const Problem& problem);

const MatrixUnit& unit_for(const Target& target, int block_m);

// Throw std::invalid_argument unless the kernel can be built and launched with this config.
void validate(const SmallMConfig& config, const Problem& problem, const Target& target);
void validate(const TiledConfig& config, const Problem& problem, const Target& target);

std::string describe(const SmallMConfig& config);
std::string describe(const TiledConfig& config);

// A cap on a lane's registers, or 0. Without it NVRTC takes a few more for some formats, which
// costs a quarter of the occupancy.
int register_limit(const Problem& problem, const SmallMConfig& config, const Target& target);

// Of the shared memory that device/weights/pair_table.h adds to a block, or 0 without that table.
int pair_table_bytes(const Problem& problem, const Target& target);

// Of one wave's results for one token, in shared memory.
int token_bytes(const Problem& problem, int n_tiles);

int wave_bytes(const Problem& problem, const SmallMConfig& config, const MatrixUnit& unit);
int shared_bytes(const Problem& problem, const SmallMConfig& config, const MatrixUnit& unit);

// Whether the config's loop can run this problem at all.
bool is_regular(const TiledConfig& config, const Problem& problem, const Target& target);

// The grouped kernel has a main loop for each multiple of this many tokens.
int tail_m(const TiledConfig& config, const Problem& problem, const Target& target);

bool copies_weights(const TiledConfig& config, const MatrixUnit& unit);
int buffer_bytes(const TiledConfig& config, const MatrixUnit& unit);
// The tokens that the epilogue stages at one time, in the activations' buffers.
int pass_m(const Problem& problem, const TiledConfig& config);
int shared_bytes(const Problem& problem, const TiledConfig& config, const MatrixUnit& unit);

}  // namespace fpx
