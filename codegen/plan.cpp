#include "codegen/plan.h"

#include <algorithm>
#include <utility>

#include "codegen/experts_plan.h"
#include "codegen/plain_emitter.h"
#include "codegen/vendor_plan.h"

namespace fpx {
namespace {

constexpr std::size_t kTunedConfigs = 6;

// A fused kernel's block sees too little of a token to find its scale.
void add_rounding(PlanSource& plan, Problem problem, const Target& target) {
  problem.epilogue = Epilogue::identity;
  problem.input = InputType::same;
  plan.launches.push_back({Kind::epilogue, plan.kernels.size()});
  plan.kernels.push_back(emit_epilogue(problem, 0, target, problem.output_width(0)));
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
      if (problem.output != InputType::same) add_rounding(plan, problem, target);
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
    for (const VendorGemm gemm : eight_bit_gemms(problem, target, size_m)) {
      plans.push_back(vendor_plan(problem, gemm, target));
    }
    plans.push_back(vendor_plan(problem, VendorGemm::wide, target));
  }
}

std::vector<KernelSource> kernels_of(std::vector<PlanSource> plans) {
  std::vector<KernelSource> kernels;
  for (PlanSource& plan : plans) {
    for (KernelSource& kernel : plan.kernels) add_once(kernels, std::move(kernel));
  }
  return kernels;
}

std::vector<i64> sizes_to_plan(std::optional<i64> size_m, const Target& target) {
  if (size_m) return {planned_m(*size_m, target)};
  std::vector sizes{planned_m(1, target)};
  while (planned_m(sizes.back() + 1, target) > sizes.back()) {
    sizes.push_back(planned_m(sizes.back() + 1, target));
  }
  return sizes;
}

}  // namespace

std::size_t add_once(std::vector<KernelSource>& kernels, KernelSource kernel) {
  const auto found = std::ranges::find(kernels, kernel.text, &KernelSource::text);
  if (found != kernels.end()) return found - kernels.begin();
  kernels.push_back(std::move(kernel));
  return kernels.size() - 1;
}

std::string Plan::label() const {
  return std::string(name_of(path)) + (config.empty() ? "" : " ") + config;
}

std::vector<PlanSource> emit_plans(const Problem& problem, const Target& target, i64 size_m,
                                   bool tunes) {
  if (problem.experts != Experts::none) return experts_plans(problem, target, size_m);
  std::vector<PlanSource> plans;
  for (const Kind path : paths(problem, target, size_m)) {
    add_plans(plans, path, problem, target, size_m, tunes);
  }
  if (leading_gemm(problem, target, size_m)) {
    // The 8-bit GEMMs go first.
    const auto is_8_bit = [](const Plan& plan) { return plan.gemm != VendorGemm::wide; };
    const auto first = std::ranges::find_if(plans, is_8_bit);
    std::rotate(plans.begin(), first, std::find_if_not(first, plans.end(), is_8_bit));
  }
  return plans;
}

std::vector<KernelSource> emit_likely(const Problem& problem, const Target& target,
                                      std::optional<i64> size_m, bool tunes) {
  if (problem.experts != Experts::none) return emit_defaults(problem, target, size_m);
  validate(problem);
  std::vector<PlanSource> plans;
  for (const i64 bucket : sizes_to_plan(size_m, target)) {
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
  for (const i64 bucket : sizes_to_plan(size_m, target)) {
    plans.push_back(emit_plans(problem, target, bucket, false).front());
  }
  return kernels_of(std::move(plans));
}

std::vector<KernelSource> emit_all(const Problem& problem, const Target& target) {
  if (problem.experts != Experts::none) return emit_defaults(problem, target, {});
  validate(problem);
  std::vector<PlanSource> plans;
  for (const Kind path : {Kind::small_m, Kind::tiled, Kind::warpgroup}) {
    for (const i64 size_m : sizes_to_plan({}, target)) {
      if (std::ranges::count(paths(problem, target, size_m), path) == 0) continue;
      add_plans(plans, path, problem, target, size_m, false);
    }
  }
  add_plans(plans, Kind::vendor_gemm, problem, target, kMBuckets.back(), false);
  return kernels_of(std::move(plans));
}

}  // namespace fpx
