// Picks the config whose busiest compute unit finishes first, by a small model of time. Its
// constants were fitted to benchmarks/tune_small_m.py on an H100.
#include <algorithm>
#include <limits>

#include "codegen/config.h"

namespace fpx {

Config choose_config(const Problem& problem, const Target& target, int tokens) {
  Config best{};
  double least = std::numeric_limits<double>::infinity();
  const Family& family = *target.family;
  const int operands = info(problem.epilogue).operands;
  for (int row_tiles = 1; row_tiles <= std::clamp(tokens / 4 / operands, 1, 4); ++row_tiles) {
    for (const int waves : {2, 4, 8}) {
      for (const int stages : {2, 1}) {
        const Config config{tokens, row_tiles, waves, stages,
                            family.overlaps_launches && tokens >= 16};
        const int tiles = row_tiles * operands;
        const int registers =
            40 + (family.vendor == Vendor::amd ? 40 : 16) * tiles * stages + 3 * tokens;
        const int resident = std::min(65536 / (registers * 32 * waves),
                                      family.shared_bytes / shared_bytes(problem, config));
        if (registers > 255 || resident < 1) continue;
        const i64 blocks = ceil_div(row_blocks(problem, row_tiles), family.compute_units);
        const double rounds = ceil_div(ceil_div(problem.depth, kTileDepth), waves);
        const double time = blocks * rounds * waves * (tiles + tokens / 16.0) +
                            ceil_div(blocks, resident) * (2 * rounds / stages + 8);
        if (time < least) least = time, best = config;
      }
    }
  }
  return best;
}

}  // namespace fpx
