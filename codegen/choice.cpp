#include "codegen/choice.h"

#include <algorithm>
#include <utility>

#include "codegen/estimate.h"

namespace fpx {
namespace {

// Two instructions for each pair of weights and each token soon fill the instruction cache.
bool multiplies_in_float32(const Problem& problem, const Target& target) {
  return target.family->unit.cycles == 0 && problem.dtype == Dtype::bfloat16;
}

int max_block_m(const Problem& problem, const Target& target) {
  return multiplies_in_float32(problem, target) ? 8 : target.family->unit.max_m;
}

// A bucket's plan must fill the GPU at the lowest M that it serves.
i64 fewest_m(i64 size_m) {
  const auto* const bucket = std::ranges::find(kMBuckets, m_bucket(size_m));
  return bucket == kMBuckets.begin() ? 1 : *std::prev(bucket) + 1;
}

bool fills(const Target& target, i64 blocks) {
  return 10 * blocks >= 9 * i64{target.family->hardware.compute_units};
}

// Whether a block's start and end count for little beside its main loop.
bool has_deep_k(const Problem& problem) { return problem.size_k >= i64{64} * kTileK; }

// With under two K tiles, a block would have no load in flight while it multiplies.
i64 max_split_k(const Problem& problem) {
  return std::clamp<i64>(ceil_div(problem.size_k, kTileK) / 2, 1, kMaxSplitK);
}

// A lane that holds their codes has few registers left. Where a tile of 8-bit steps is one stage,
// none of them is free before the next tile arrives.
TiledConfig for_two_whole_rows(TiledConfig config, const Problem& problem, const Target& target) {
  if (problem.layout().scales_accumulators()) {
    // Offsets take a third set of accumulators. Eight waves would load 32 tokens at a time.
    const bool has_offsets = problem.layout().zero_kind == ZeroKind::offset;
    config.block_m = has_offsets ? 16 : 32;
    if (has_offsets || problem.input != InputType::same) config.waves = 4;
  }
  const int threads = config.waves * target.family->hardware.lanes;
  const int tokens_per_load = threads * kVectorK / (2 * kStepK);
  if (problem.input != InputType::same && config.block_m % tokens_per_load == 0) {
    config.stage_steps = 2;
  }
  return config;
}

// A GLU with offsets in small groups, whose widest tiles would spill there.
bool crowds_rdna(const Problem& problem, const Target& target) {
  const bool is_rdna = target.family->vendor == Vendor::amd && target.family->hardware.lanes == 32;
  return is_rdna && problem.layout().groups() >= 4 && accumulator_sets(problem) > 4;
}

// Where both kernels read the weight once, and neither rounds it.
std::vector<Kind> small_m_paths(const Problem& problem, const Target& target, i64 size_m) {
  const std::vector<WarpgroupConfig> configs = warpgroup_configs(problem, target, size_m);
  if (configs.empty()) return {Kind::small_m, Kind::vendor_gemm};
  if (size_m > 16) return {Kind::warpgroup, Kind::small_m, Kind::vendor_gemm};
  const SmallMConfig small_m = choose_small_m_config(problem, target, size_m);
  // Memory idles between rounds of small-M blocks, while the warpgroup kernel's copies go on.
  // Two levels of scales, or a table, leave the small-M kernel no registers to hide its loads with.
  const Layout layout = problem.layout();
  const bool small_m_stalls = layout.has_two_levels() || layout.element.is_table() ||
                              has_deep_k(problem) || !runs_at_once(problem, small_m, target);
  const bool warpgroup_leads = (size_m == 16 && small_m_stalls) ||
                               estimate_microseconds(problem, configs.front(), target, size_m) <
                                   estimate_microseconds(problem, small_m, target);
  // The estimates were not fitted to a K so short that the pipeline never fills.
  if (warpgroup_leads && problem.size_k >= i64{8} * kTileK)
    return {Kind::warpgroup, Kind::small_m, Kind::vendor_gemm};
  return {Kind::small_m, Kind::warpgroup, Kind::vendor_gemm};
}

// Where no ring fits, the activations pass through registers.
TiledConfig with_fitting_ring(TiledConfig config, const Problem& problem, const Target& target) {
  const MatrixUnit& unit = tiled_unit(target, problem.input);
  // Two waves on each SIMD matter more than a deep ring.
  const Hardware& hardware = target.family->hardware;
  const int most_bytes =
      std::min(hardware.shared_bytes, hardware.unit_shared_bytes * config.waves / 8);
  while (config.copy_stages > 2 && shared_bytes(problem, config, unit) > most_bytes)
    --config.copy_stages;
  // A phase's fragments leave no registers for the sums of a group.
  config.ping_pong &= !problem.layout().scales_accumulators();
  if (!is_regular(config, problem, target) ||
      shared_bytes(problem, config, unit) > hardware.shared_bytes) {
    config = {config.block_m, config.n_tiles, config.waves, config.stage_steps};
  }
  return config;
}

}  // namespace

std::vector<Kind> paths(const Problem& problem, const Target& target, i64 size_m) {
  if (!fused_obstacle(problem).empty()) return {Kind::vendor_gemm};
  if (problem.norm) return {Kind::small_m, Kind::vendor_gemm};
  const bool has_warpgroups = warpgroup_obstacle(problem, target).empty();
  if (problem.input != InputType::same) {
    return {has_warpgroups ? Kind::warpgroup : Kind::tiled, Kind::vendor_gemm};
  }
  // The small-M kernel reads the weight once for each block of tokens.
  const i64 reads = ceil_div(m_bucket(size_m), max_block_m(problem, target));
  if (problem.storage.is_foreign()) {
    if (reads <= 2) return {Kind::small_m, Kind::vendor_gemm};
    if (reads <= 8) return {Kind::vendor_gemm, Kind::small_m};
    return {Kind::vendor_gemm};
  }
  if (reads == 1 && has_warpgroups && m_bucket(size_m) > kMBuckets.front()) {
    return small_m_paths(problem, target, m_bucket(size_m));
  }
  if (reads == 1) return {Kind::small_m, Kind::vendor_gemm};
  if (has_warpgroups && reads == 2) return {Kind::warpgroup, Kind::small_m, Kind::vendor_gemm};
  if (has_warpgroups) return {Kind::warpgroup, Kind::vendor_gemm};
  if (target.family->unit.cycles == 0) {
    if (reads == 2) return {Kind::small_m, Kind::tiled, Kind::vendor_gemm};
    if (reads <= 8) return {Kind::vendor_gemm, Kind::tiled, Kind::small_m};
  }
  // Dequantizing moves over three times the packed bytes, which only many tokens pay for.
  if (reads <= 4) return {Kind::tiled, Kind::small_m, Kind::vendor_gemm};
  if (reads <= 8) return {Kind::tiled, Kind::vendor_gemm};
  return {Kind::vendor_gemm, Kind::tiled};
}

std::vector<SmallMConfig> small_m_configs(const Problem& problem, const Target& target,
                                          i64 size_m) {
  const Family& family = *target.family;
  if (problem.norm) size_m = 1;  // of a block
  // A wave's load of activations covers a token with each 16 lanes.
  const auto block_m = static_cast<int>(
      std::clamp<i64>(m_bucket(size_m), family.hardware.lanes / 16, max_block_m(problem, target)));
  // With fewer tokens, the next kernel's waiting blocks would take places that this one can use.
  const bool early_pdl = family.has_pdl && block_m >= 16;
  // More rows only pay by sharing activations, which matters little without a matrix unit.
  const int useful_tiles = family.unit.cycles == 0 ? 1 : std::clamp(block_m / 4, 1, 4);
  const int most_tiles = useful_tiles / info(problem.epilogue).operands;

  const auto time = [&](const SmallMConfig& config) {
    return estimate_microseconds(problem, config, target);
  };
  std::vector<SmallMConfig> configs;
  const auto consider = [&](const SmallMConfig& config) {
    if (time(config) == kNever || std::ranges::count(configs, config) > 0) return;
    configs.insert(std::ranges::upper_bound(configs, time(config), {}, time), config);
  };
  consider({block_m, 1, 2, 2, early_pdl});
  for (int n_tiles = std::max(most_tiles, 1); n_tiles >= 1; --n_tiles) {
    for (const int waves : {2, 4, 8}) {
      // One stage counts on other waves to hide each load, which only a timing can confirm.
      for (int stages = 2; stages >= (family.was_timed ? 1 : 2); --stages) {
        consider({block_m, n_tiles, waves, stages, early_pdl});
      }
    }
  }
  // Where there are too few blocks to fill the GPU, more waves can.
  const i64 blocks_a_unit = ceil_div(n_blocks(problem, 1), family.hardware.compute_units);
  if (family.was_timed && block_m <= 8 && blocks_a_unit <= (has_deep_k(problem) ? 2 : 1)) {
    for (const int stages : {2, 1}) consider({block_m, 1, 16, stages, early_pdl});
  }
  if (!configs.empty()) return configs;
  if (block_m > 8) return small_m_configs(problem, target, block_m / 2);
  return {{block_m, 1, 2, 1, early_pdl}};
}

SmallMConfig choose_small_m_config(const Problem& problem, const Target& target, i64 size_m) {
  return small_m_configs(problem, target, size_m).front();
}

std::vector<WarpgroupConfig> warpgroup_configs(const Problem& problem, const Target& target,
                                               i64 size_m) {
  size_m = planned_m(size_m, target);
  std::vector<std::pair<double, WarpgroupConfig>> timed;
  const auto consider = [&](const WarpgroupConfig& config) {
    if (!fits(config, problem, target)) return;
    if (size_m <= kMaxExactM && resources(config, problem, target).rounds_weights) return;
    const double time = estimate_microseconds(problem, config, target, size_m);
    if (time != kNever) timed.emplace_back(time, config);
  };
  for (const int block_m : {16, 32, 64, 80, 96, 128, 160, 192, 256}) {
    if (block_m > std::max<i64>(size_m, 16)) break;
    for (const int n_tiles : {1, 2}) {
      for (const int waves : {4, 8, 12, 16}) {
        for (const int split_k : {1, 2, 3, 4, 6}) consider({block_m, n_tiles, waves, split_k});
      }
    }
  }
  std::ranges::sort(timed);
  std::vector<WarpgroupConfig> configs;
  configs.reserve(timed.size());
  for (const auto& [time, config] : timed) configs.push_back(config);
  return configs;
}

std::vector<TiledConfig> tiled_configs(const Problem& problem, const Target& target) {
  std::vector<TiledConfig> configs;
  const MatrixUnit& unit = tiled_unit(target, problem.input);
  for (TiledConfig config : unit.tiled) {
    if (multiplies_in_float32(problem, target) && config.block_m > 16) continue;
    // Each further set of accumulators takes the place of some, and so do many scales.
    const Layout layout = problem.layout();
    const bool has_many_offsets = crowds_rdna(problem, target);
    const bool has_many_params =
        has_many_offsets || (layout.scales_accumulators() && layout.groups() == kSteps);
    if (has_many_offsets && unit.cycles == 0) config.block_m = std::min(config.block_m, 16);
    for (int sets = accumulator_sets(problem) << has_many_params; sets > 1; sets = (sets + 1) / 2) {
      const int threads = config.waves * target.family->hardware.lanes;
      const int tokens_per_load = threads * kVectorK / (config.stage_steps * kStepK);
      if (config.n_tiles > 1) {
        config.n_tiles /= 2;
      } else if (config.block_m > (sets == 2 ? 64 : 32) &&
                 config.block_m / 2 % std::max(tokens_per_load, 16) == 0) {
        config.block_m /= 2;
      }
    }
    if (unit.lane_quarters == kQuarters && info(problem.epilogue).operands == 2) {
      config = for_two_whole_rows(config, problem, target);
    }
    config = with_fitting_ring(config, problem, target);
    if (std::ranges::count(configs, config) == 0) configs.push_back(config);
  }
  return configs;
}

std::vector<SmallMConfig> small_m_short_list(const Problem& problem, const Target& target,
                                             i64 size_m) {
  const SmallMConfig usual = choose_small_m_config(problem, target, size_m);
  // Hopper splits K in its warpgroup kernel, with no second launch.
  if (target.family->has_warpgroups || problem.norm) return {usual};
  SmallMConfig split = usual;
  const i64 blocks = n_blocks(problem, usual.n_tiles) * ceil_div(fewest_m(size_m), usual.block_m);
  while (!fills(target, blocks * split.split_k)) ++split.split_k;
  if (split.split_k == 1 || split.split_k > max_split_k(problem)) return {usual};
  while (split.waves > 2 && i64{split.waves} * split.split_k * kTileK > problem.size_k)
    split.waves /= 2;
  return {usual, split};
}

std::vector<TiledConfig> tiled_short_list(const Problem& problem, const Target& target,
                                          i64 size_m) {
  std::vector<TiledConfig> configs;
  for (TiledConfig config : tiled_configs(problem, target)) {
    for (; config.split_k <= max_split_k(problem); ++config.split_k) configs.push_back(config);
  }
  const auto work = [&](const TiledConfig& config) {
    return estimate_work(problem, config, target, m_bucket(size_m));
  };
  std::vector<TiledConfig> list;
  const auto include_one = [&](auto is_wanted) {
    if (std::ranges::any_of(list, is_wanted)) return;
    const TiledConfig best = std::ranges::min(configs, {}, [&](const TiledConfig& config) {
      return is_wanted(config) ? work(config) : kNever;
    });
    if (is_wanted(best)) list.push_back(best);
  };
  const bool copies = configs.front().copy_stages > 0;
  const auto is_usual = [&](const TiledConfig& config) {
    return (config.copy_stages > 0) == copies;
  };
  include_one(is_usual);
  // A smaller card of the family may need no split.
  include_one([&](const TiledConfig& config) { return is_usual(config) && config.split_k == 1; });
  include_one([&](const TiledConfig& config) {
    const i64 tiles = n_blocks(problem, config.waves * config.n_tiles) *
                      ceil_div(fewest_m(size_m), config.block_m);
    return is_usual(config) && fills(target, tiles * config.split_k);
  });
  // No estimate can tell whether direct loads to LDS win, but they need a long loop to do so. With
  // no such rival, the runner-up is timed if it is within the estimates' scatter.
  const bool has_other_loop = !std::ranges::all_of(configs, is_usual);
  const bool runs_long = problem.size_k >= i64{8} * kTileK * list.front().split_k;
  include_one([&](const TiledConfig& config) {
    if (has_other_loop) return runs_long && !is_usual(config);
    return config != list.front() && work(config) < 1.08 * work(list.front());
  });
  return list;
}

TiledConfig choose_tiled_config(const Problem& problem, const Target& target, i64 size_m) {
  return tiled_short_list(problem, target, size_m).front();
}

}  // namespace fpx
