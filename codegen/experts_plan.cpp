#include "codegen/experts_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "codegen/instantiate.h"

namespace fpx {
namespace {

constexpr std::string_view kScalarMembers = R"(
  static constexpr int kK = {size_k};
  static constexpr int kSegments = {segments};
  static constexpr u32 kBiasMask = {has_bias:d};
  FPX_INLINE static constexpr int size_n(int) {{ return {size_n}; }}
  static constexpr int kBlockM = {block_m};
  static constexpr int kRowBytes = {row_bytes};)";

constexpr std::string_view kSumMembers = R"(
  using Value = {value};
  static constexpr int kN = {size_n};
  static constexpr int kThreadItems = {thread_items};)";

KernelSource emit_sort(const Problem& problem, const Target& target) {
  constexpr int kThreads = 512;
  KernelSource source = instantiate({Kind::sort_pairs, "kernels/sort_pairs.h", "Routing", ""},
                                    {problem.format, problem.dtype, 0, {}}, target, kThreads);
  source.launch.shared_bytes = 2 * kThreads / target.family->hardware.lanes * int{sizeof(int)};
  source.launch.block_items = 1;
  source.launch.uses_pdl = target.family->has_pdl;
  return source;
}

KernelSource emit_sum(const Problem& problem, const Target& target) {
  constexpr int kThreads = 128;
  const i64 size_n = problem.output_width(0);
  const int items = size_n % 8 == 0 ? 16 / info(problem.dtype).bytes : 1;
  const std::string members =
      fmt::format(kSumMembers, fmt::arg("value", info(problem.dtype).device_type),
                  fmt::arg("size_n", size_n), fmt::arg("thread_items", items));
  KernelSource source = instantiate(
      {Kind::sum_slots, "kernels/sum_slots.h", "SumArguments", members}, problem, target, kThreads);
  source.launch.block_items = i64{kThreads} * items;
  source.launch.uses_pdl = target.family->has_pdl;
  source.properties.emplace_back("dtype", info(problem.dtype).name);
  source.properties.emplace_back("n", std::to_string(size_n));
  return source;
}

KernelSource emit_scalar(const Problem& problem, const Target& target) {
  constexpr int kBlockM = 16;
  // The padding puts the threads of neighbouring rows in different banks.
  constexpr int kRowBytes = 4 * (kTileK + kQuarters);
  const SegmentShape shape = problem.segments[0];
  const std::string members =
      fmt::format(kScalarMembers, fmt::arg("size_k", problem.size_k),
                  fmt::arg("segments", problem.segments.size()),
                  fmt::arg("has_bias", shape.has_bias), fmt::arg("size_n", shape.size_n),
                  fmt::arg("block_m", kBlockM), fmt::arg("row_bytes", kRowBytes));
  KernelSource source = instantiate({Kind::scalar, "kernels/grouped_scalar.h",
                                     fmt::format("ExpertsArguments<{}>", problem.segments.size()),
                                     output_members(problem) + members},
                                    problem, target, kChunks);
  source.launch.shared_bytes =
      kTileN * kRowBytes + 4 * kBlockM * kChunks * info(problem.epilogue).operands;
  source.launch.blocks = n_blocks(problem, 1);
  source.launch.block_m = kBlockM;
  source.properties.emplace_back("dtype", info(problem.dtype).name);
  source.properties.emplace_back("n", std::to_string(shape.size_n));
  source.properties.emplace_back("k", std::to_string(problem.size_k));
  source.properties.emplace_back("experts", "yes");
  describe_epilogue(source);
  return source;
}

// The estimates see the experts that a call reaches as one weight. Their number is no part of a
// problem, so it is that of a typical model.
Problem stacked(Problem problem, i64 size_m) {
  const i64 experts = m_bucket(size_m) == kMBuckets.front() ? 8 : 64;
  const SegmentShapes shapes = std::exchange(problem.segments, {});
  for (const SegmentShape& shape : shapes) {
    problem.segments.push_back({experts * shape.size_n, shape.has_bias});
  }
  return problem;
}

SmallMConfig grouped_small_m_config(const Problem& problem, const Target& target, i64 size_m) {
  SmallMConfig config = choose_small_m_config(stacked(problem, size_m), target, size_m);
  // The next kernel then fetches its weights while this one runs.
  config.early_pdl |= target.family->has_pdl && !needs_sort(config.block_m);
  return config;
}

// The widest config with the family's usual loop that an average expert fills.
TiledConfig grouped_tiled_config(const Problem& problem, const Target& target, i64 size_m) {
  std::vector<TiledConfig> configs = tiled_configs(problem, target);
  const bool copies = configs.front().copy_stages > 0;
  std::erase_if(configs, [&](const TiledConfig& each) { return (each.copy_stages > 0) != copies; });
  const i64 tokens = m_bucket(size_m) < 256 ? 64 : 128;
  const auto found = std::ranges::find_if(configs, [&](const TiledConfig& each) {
    // K is short, so a second block on the compute unit must hide the filling of a ring.
    return each.block_m <= tokens && (!copies || each.waves <= 4);
  });
  return found == configs.end() ? configs.back() : *found;
}

}  // namespace

i64 experts_m(i64 tokens, i64 slots, i64 experts) {
  // Few pairs then share an expert, and a token names none twice.
  if (tokens == 1 || 4 * tokens * slots <= experts) return 1;
  return std::max(ceil_div(2 * tokens * slots, experts), kMBuckets.front() + 1);
}

std::vector<PlanSource> experts_plans(const Problem& problem, const Target& target, i64 size_m) {
  std::vector<PlanSource> plans;
  const auto add_launch = [&](KernelSource kernel) {
    PlanSource& plan = plans.back();
    plan.launches.push_back({kernel.kind, plan.kernels.size()});
    plan.kernels.push_back(std::move(kernel));
  };
  const auto add_plan = [&](KernelSource kernel, std::string config) {
    plans.push_back({{kernel.kind, std::move(config), {}}, {}});
    if (needs_sort(kernel.launch.block_m)) add_launch(emit_sort(problem, target));
    add_launch(std::move(kernel));
    if (problem.experts == Experts::summed) add_launch(emit_sum(problem, target));
  };
  if (fused_obstacle(problem).empty()) {
    const SmallMConfig small_m = grouped_small_m_config(problem, target, size_m);
    if (m_bucket(size_m) > std::max(small_m.block_m, 16)) {
      const TiledConfig tiled = grouped_tiled_config(problem, target, size_m);
      add_plan(emit_tiled(problem, tiled, target), describe(tiled));
    }
    add_plan(emit_small_m(problem, small_m, target), describe(small_m));
  }
  add_plan(emit_scalar(problem, target), "");
  plans.push_back({{Kind::expert_by_expert, "", {}}, {}});
  return plans;
}

}  // namespace fpx
