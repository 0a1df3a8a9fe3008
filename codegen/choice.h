// Chooses how a problem runs on a target at a given M.
#pragma once

#include <array>
#include <vector>

#include "codegen/emitter.h"

namespace fpx {

// M is rounded up to one of these buckets, or down to the last, and each bucket has one plan.
constexpr std::array<i64, 16> kMBuckets{2,   8,   16,  32,  64,   96,   128,  160,
                                        192, 256, 384, 512, 1024, 2048, 4096, 8192};

constexpr i64 m_bucket(i64 size_m) {
  for (const i64 limit : kMBuckets) {
    if (size_m <= limit) return limit;
  }
  return kMBuckets.back();
}

// The M that a call's plan is made for. The warpgroup kernel cannot split its last round of tiles,
// so for many tokens its config depends on more than the bucket.
constexpr i64 kFineMStep = 256;
constexpr i64 kMaxFineM = 16384;

constexpr i64 planned_m(i64 size_m, const Target& target) {
  if (!target.family->has_warpgroups || size_m <= 4 * kFineMStep) return m_bucket(size_m);
  return ceil_div(smaller(size_m, kMaxFineM), kFineMStep) * kFineMStep;
}

// The kinds of GEMM that may be the fastest, the likeliest first. The vendor's is always one.
std::vector<Kind> paths(const Problem& problem, const Target& target, i64 size_m);

// Candidate configs, with the fastest estimate first. Up to kMaxExactM, warpgroup configs that
// round the weights are left out, so that list may be empty.
std::vector<SmallMConfig> small_m_configs(const Problem& problem, const Target& target, i64 size_m);
std::vector<WarpgroupConfig> warpgroup_configs(const Problem& problem, const Target& target,
                                               i64 size_m);
SmallMConfig choose_small_m_config(const Problem& problem, const Target& target, i64 size_m);
TiledConfig choose_tiled_config(const Problem& problem, const Target& target, i64 size_m);

// The default config, and then a few that may beat it, for a timing. One of them gives work to
// nearly every compute unit, unless the problem is too small for that.
std::vector<SmallMConfig> small_m_short_list(const Problem& problem, const Target& target,
                                             i64 size_m);
std::vector<TiledConfig> tiled_short_list(const Problem& problem, const Target& target, i64 size_m);

// The tiled configs for this dtype and epilogue, the widest first. They do not split K.
std::vector<TiledConfig> tiled_configs(const Problem& problem, const Target& target);

}  // namespace fpx
