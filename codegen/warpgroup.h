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
constexpr int kMaxExactM = 32;

struct WarpgroupConfig {
  int block_m;  // tokens
  int n_tiles;  // tiles of 16 output rows, of each wave
  int waves;    // consumer waves, which split N
  int split_k;  // the blocks of a cluster

  auto operator<=>(const WarpgroupConfig&) const = default;
};

struct WarpgroupResources {
  int resident_blocks;     // on a compute unit
  int registers;           // of a consumer lane
  int producer_registers;  // of a producer lane
  int stages;              // of the pipeline
  int token_bytes;         // of a warpgroup's staged outputs
  int pass_m;              // the tokens that the epilogue stages at once
  int area_bytes;          // in which a warpgroup stages them, and before that its low-rank terms
  int shared_bytes;
  int batch_slices;     // that are decoded at one time
  int ping_pong_tiles;  // by which the second warpgroup starts late
  bool rounds_weights;  // a group's scale goes to its weights, not to the accumulator
};

// Why the problem cannot use this kernel. Empty if it can.
std::string_view warpgroup_obstacle(const Problem& problem, const Target& target);

bool fits(const WarpgroupConfig& config, const Problem& problem, const Target& target);

// Throws std::invalid_argument unless the kernel can be built and launched with this config.
void validate(const WarpgroupConfig& config, const Problem& problem, const Target& target);

WarpgroupResources resources(const WarpgroupConfig& config, const Problem& problem,
                             const Target& target);

std::string describe(const WarpgroupConfig& config);

// The members of a Spec that issue one wgmma. Their text depends on the number of tokens.
std::string spell_wgmma(const Problem& problem, int block_m);

}  // namespace fpx
