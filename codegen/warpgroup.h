// The shape of Hopper's warpgroup kernel, and what it needs.
#pragma once

#include <compare>
#include <string>
#include <string_view>

#include "codegen/problem.h"
#include "codegen/target.h"

namespace fpx {

constexpr int kWarpgroupWaves = 4;
// Up to here no path rounds a weight that the small-M kernel would not.
constexpr int kMostExactTokens = 32;

struct WarpgroupConfig {
  int tokens;     // rows of x
  int row_tiles;  // tiles of 16 output rows, of each wave
  int waves;      // that multiply, and split N
  int splits;     // blocks of a cluster, which split K

  auto operator<=>(const WarpgroupConfig&) const = default;
};

struct WarpgroupResources {
  int resident_blocks;  // on a compute unit
  int registers;        // of a lane that multiplies
  int copy_registers;   // of the others
  int stages;           // boxes in the ring
  int token_bytes;      // of a warpgroup's staged outputs
  int pass_tokens;      // that are staged at one time
  int shared_bytes;
  int chunk_slices;     // that are decoded at one time
  int lag_tiles;        // by which the second warpgroup starts late
  bool rounds_weights;  // a group's scale goes to its weights, not to their sum
};

// Why the problem cannot use this kernel. Empty if it can.
std::string_view warpgroup_obstacle(const Problem& problem, const Target& target);

bool fits(const WarpgroupConfig& config, const Problem& problem, const Target& target);

// Throws std::invalid_argument unless the kernel can be built and launched with this config.
void validate(const WarpgroupConfig& config, const Problem& problem, const Target& target);

WarpgroupResources resources(const WarpgroupConfig& config, const Problem& problem,
                             const Target& target);

std::string describe(const WarpgroupConfig& config);

// The member of a Spec that issues one wgmma. Its text depends on the number of tokens.
std::string spell_wgmma(const Problem& problem, int tokens);

}  // namespace fpx
