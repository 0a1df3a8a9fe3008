#include "codegen/plan.h"

#include <algorithm>
#include <utility>

#include "codegen/plain_emitter.h"

namespace fpx {
namespace {

constexpr std::size_t kTunedConfigs = 6;
constexpr i64 kScratchAlignment = 256;  // the vendor's GEMM is slower on less

// Returns the kernel's index.
std::size_t add_once(std::vector<KernelSource>& kernels, KernelSource kernel) {
  const auto found = std::ranges::find(kernels, kernel.text, &KernelSource::text);
  if (found != kernels.end()) return found - kernels.begin();
  kernels.push_back(std::move(kernel));
  return kernels.size() - 1;
}

// The scratch memory holds one dequantized weight, and then a gated unit's second operand.
PlanSource vendor_plan(const Problem& problem, const Target& target) {
  PlanSource plan{{Kind::vendor_gemm, "", {}}, {}};
  const std::size_t operands = info(problem.epilogue).operands;
  i64 row_bytes = 0;
  for (std::size_t i = 0; i < problem.segments.size(); ++i) {
    const std::size_t dequantize = add_once(plan.kernels, emit_dequantize(problem, i, target));
    plan.launches.push_back({Kind::dequantize, i, dequantize});
    plan.launches.push_back({Kind::vendor_gemm, i});
    if (!problem.is_plain() && (i + 1) % operands == 0) {
      const std::size_t epilogue = add_once(plan.kernels, emit_epilogue(problem, i, target));
      plan.launches.push_back({Kind::epilogue, i, epilogue});
    }
    row_bytes = std::max(row_bytes, problem.segments[i].size_n * info(problem.dtype).bytes);
  }
  plan.scratch_bytes = ceil_div(row_bytes * problem.size_k, kScratchAlignment) * kScratchAlignment;
  plan.scratch_token_bytes = operands == 2 ? row_bytes : 0;
  return plan;
}

void add_plans(std::vector<PlanSource>& plans, Kind path, const Problem& problem,
               const Target& target, i64 size_m, bool tunes) {
  const auto add_fused = [&](auto configs, const auto& tuned, auto emit) {
    for (const auto& config : tuned) {
      if (!tunes || configs.size() >= kTunedConfigs) break;
      if (std::ranges::count(configs, config) == 0) configs.push_back(config);
    }
    for (const auto& config : configs) {
      PlanSource plan{{path, describe(config), {{path}}}, {emit(problem, config, target)}};
      plan.scratch_token_bytes = plan.kernels.front().launch.scratch_token_bytes;
      plans.push_back(std::move(plan));
    }
  };
  if (path == Kind::small_m) {
    add_fused(small_m_short_list(problem, target, size_m), small_m_configs(problem, target, size_m),
              emit_small_m);
  } else if (path == Kind::warpgroup) {
    const std::vector configs = warpgroup_configs(problem, target, size_m);
    if (!configs.empty()) add_fused(std::vector{configs.front()}, configs, emit_warpgroup);
  } else if (path == Kind::tiled) {
    add_fused(tiled_short_list(problem, target, size_m), tiled_configs(problem, target),
              emit_tiled);
  } else {
    plans.push_back(vendor_plan(problem, target));
  }
}

std::vector<KernelSource> kernels_of(std::vector<PlanSource> plans) {
  std::vector<KernelSource> kernels;
  for (PlanSource& plan : plans) {
    for (KernelSource& kernel : plan.kernels) add_once(kernels, std::move(kernel));
  }
  return kernels;
}

}  // namespace

std::string Plan::label() const {
  return std::string(name_of(path)) + (config.empty() ? "" : " ") + config;
}

std::vector<PlanSource> emit_plans(const Problem& problem, const Target& target, i64 size_m,
                                   bool tunes) {
  std::vector<PlanSource> plans;
  for (const Kind path : paths(problem, target, size_m)) {
    add_plans(plans, path, problem, target, size_m, tunes);
  }
  return plans;
}

std::vector<KernelSource> emit_likely(const Problem& problem, const Target& target,
                                      std::optional<i64> size_m, bool tunes) {
  validate(problem);
  std::vector<PlanSource> plans;
  for (const i64 bucket : kMBuckets) {
    if (size_m && bucket != m_bucket(*size_m)) continue;
    for (const Kind path : paths(problem, target, bucket)) {
      add_plans(plans, path, problem, target, bucket, tunes);
      if (target.family->was_timed && !tunes) break;
    }
  }
  return kernels_of(std::move(plans));
}

std::vector<KernelSource> emit_defaults(const Problem& problem, const Target& target,
                                        std::optional<i64> size_m) {
  validate(problem);
  std::vector<PlanSource> plans;
  for (const i64 bucket : kMBuckets) {
    if (size_m && bucket != m_bucket(*size_m)) continue;
    plans.push_back(emit_plans(problem, target, bucket, false).front());
  }
  return kernels_of(std::move(plans));
}

std::vector<KernelSource> emit_all(const Problem& problem, const Target& target) {
  validate(problem);
  std::vector<PlanSource> plans;
  for (const Kind path : {Kind::small_m, Kind::tiled, Kind::warpgroup}) {
    for (const i64 bucket : kMBuckets) {
      if (std::ranges::count(paths(problem, target, bucket), path) == 0) continue;
      add_plans(plans, path, problem, target, bucket, false);
    }
  }
  plans.push_back(vendor_plan(problem, target));
  return kernels_of(std::move(plans));
}

}  // namespace fpx
