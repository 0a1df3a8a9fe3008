// Chooses how a problem runs on a target.
#pragma once

#include <array>
#include <compare>
#include <string>
#include <string_view>

#include "codegen/problem.h"
#include "codegen/target.h"

namespace fpx {

// The shape of the fused kernel's blocks.
struct Config {
  int tokens;     // rows of x
  int row_tiles;  // tiles of 16 output rows
  int waves;      // which split K
  int stages;     // tiles of K that a wave holds or has asked for
  // Where launches overlap, whether the next kernel may start as this one does, not as it ends.
  bool yields_early;

  auto operator<=>(const Config&) const = default;
};

// M picks the first of these that holds it. Past the last, several blocks share the tokens, until
// dequantizing first is faster.
constexpr std::array kTokenClasses{2, 8, 16, 32};
constexpr i64 kMaxFusedTokens = 64;

constexpr int block_tokens(i64 tokens) {
  for (const int token_class : kTokenClasses) {
    if (tokens <= token_class) return token_class;
  }
  return kTokenClasses.back();
}

// The fused kernel reaches a block's activations by 32-bit offsets.
constexpr i64 kMaxFusedStride = i64{1} << 25;

// Why the problem has no fused kernel at any M. Empty when it has one.
std::string_view fused_obstacle(const Problem& problem, const Target& target);

Config choose_config(const Problem& problem, const Target& target, int tokens);

// Throws std::invalid_argument unless the kernel can be built and launched with this config.
void validate(const Config& config, const Problem& problem, const Target& target);

std::string describe(const Config& config);

// Shared memory for one token of one wave, and for a whole block.
int token_bytes(const Problem& problem, const Config& config);
int shared_bytes(const Problem& problem, const Config& config);

}  // namespace fpx
