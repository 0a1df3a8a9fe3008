// The part of Gpu that settles which plan a problem runs by.
#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "csrc/base/log.h"
#include "csrc/cache/notes.h"
#include "csrc/dispatch/budget.h"
#include "csrc/dispatch/gpu.h"
#include "csrc/dispatch/timing.h"
#include "csrc/runtime/activity.h"
#include "csrc/runtime/build.h"
#include "csrc/runtime/compiler.h"

namespace fpx {
namespace {

constexpr std::string_view kLostKernel =
    "a faster kernel did not compile or failed its check on this GPU";
constexpr std::string_view kRefused = "the vendor's library refused the usual 8-bit GEMM";
constexpr std::string_view kWonTiming = "it was the fastest when timed on this GPU";

// Changes with the method, so that an older one's winners are timed again.
constexpr int kTimingVersion = 2;

void charge(const Stopwatch& stopwatch) {
  spend_on_timing(stopwatch.seconds());
  show_timing_progress();
}

}  // namespace

std::optional<LoadedPlan> Gpu::load_plan(const PlanSource& source, const Caller& caller,
                                         std::string_view& obstacle) {
  LoadedPlan plan{source, {}, ""};
  for (const KernelSource& kernel : source.kernels) {
    plan.kernels.push_back(load_checked(kernel, caller));
    if (plan.kernels.back() == nullptr && !plan.is_last_resort()) {
      if (obstacle.empty()) obstacle = kLostKernel;
      return std::nullopt;
    }
  }
  if (plan.gemm == VendorGemm::wide || caller.vendor_accepts(plan)) return plan;
  log(LogLevel::warning, fmt::format("torch refuses {} on {}, so another path takes its place",
                                     plan.label(), description_.name));
  if (obstacle.empty()) obstacle = kRefused;
  return std::nullopt;
}

LoadedPlan Gpu::first_working_plan(const std::vector<PlanSource>& order, const Caller& caller) {
  std::string_view obstacle;
  for (const PlanSource& source : order) {
    if (std::optional<LoadedPlan> plan = load_plan(source, caller, obstacle)) {
      plan->reason = obstacle;
      return *plan;
    }
  }
  throw std::logic_error("the vendor's GEMM is missing from the paths");
}

bool Gpu::is_loaded(const KernelSource& source) const {
  return kernels_.find(source.text) != nullptr;
}

bool Gpu::has_time_for(const PlanSource& source) const {
  if (seconds_left_to_compile() > 0) return true;
  return seconds_left_to_time() > 0 &&
         std::ranges::all_of(source.kernels, [&](const KernelSource& kernel) {
           return is_loaded(kernel) || is_cached(kernel);
         });
}

// Runs each plan once, which lets the vendor's library set itself up. Returns those that ran, and
// whether all that passed their check did: the time or the memory may run out.
std::pair<std::vector<LoadedPlan>, bool> Gpu::warm_up(const std::vector<PlanSource>& order,
                                                      const Caller& caller) {
  std::vector<LoadedPlan> plans;
  std::exception_ptr failure;
  bool is_time_up = false;
  std::string_view reason;  // why the default is not among them
  for (const PlanSource& source : order) {
    const bool is_optional = !plans.empty();
    if (is_optional && !caller.wants_tuning() && !has_time_for(source)) {
      is_time_up = true;
      continue;
    }
    const Stopwatch stopwatch;
    try {
      if (std::optional<LoadedPlan> plan = load_plan(source, caller, reason)) {
        caller.run(*plan);
        plans.emplace_back(*std::move(plan)).reason = reason;
      }
      if (&source == &order.front() && !plans.empty()) reason = kWonTiming;
    } catch (const std::runtime_error& error) {
      if (plans.empty() && &source == &order.back()) throw;
      failure = std::current_exception();
      if (&source == &order.front()) reason = "the usual path could not run";
      log(LogLevel::warning, fmt::format("the {} path is left out of a timing: {}",
                                         name_of(source.path), error.what()));
    }
    if (is_optional) charge(stopwatch);
  }
  if (plans.empty()) std::rethrow_exception(failure);
  if (is_time_up) warn_that_time_is_up();
  return {plans, failure == nullptr && !is_time_up};
}

LoadedPlan Gpu::timed_plan(std::vector<PlanSource> order, i64 size_m, const Caller& caller) {
  std::string subject = fmt::format("{} {} {}", kTimingVersion, planned_m(size_m, target_),
                                    compiler_for(target_.family->vendor).recipe(target_));
  for (const PlanSource& source : order) {
    for (const KernelSource& kernel : source.kernels) subject += kernel.text;
  }
  const std::string key = machine_key(subject);

  const bool is_captured = driver_->is_capturing(caller.stream());
  const auto is_ready = [&](const KernelSource& kernel) {
    return !is_captured || is_loaded(kernel);
  };
  if (const auto won = std::ranges::find(order, read_note(key), &Plan::label);
      won != order.end() && std::ranges::all_of(won->kernels, is_ready)) {
    const bool is_default = won == order.begin();
    std::rotate(order.begin(), won, won + 1);
    LoadedPlan plan = first_working_plan(order, caller);
    if (plan.reason.empty() && !is_default) plan.reason = kWonTiming;
    return plan;
  }
  if (is_captured) return first_working_plan(order, caller);

  const auto [plans, is_fair] = warm_up(order, caller);
  if (plans.size() == 1) return plans.front();
  const Stopwatch stopwatch;
  const LoadedPlan* const winner = fastest(plans, *target_.family, *driver_, caller);
  stopwatch.count_as("timed");
  charge(stopwatch);
  if (winner == nullptr) return plans.front();
  if (is_fair) {
    write_note(key, winner->label(),
               subject_of_note(order.front().kernels.front(), description_.name));
  }
  return *winner;
}

LoadedPlan Gpu::make_plan(const Problem& problem, i64 size_m, Timing timing, const Caller& caller) {
  validate(problem);
  validate(problem.input, target_);
  const std::vector order = emit_plans(problem, target_, size_m, timing == Timing::configs);
  LoadedPlan plan = timing != Timing::none && order.size() > 1 ? timed_plan(order, size_m, caller)
                                                               : first_working_plan(order, caller);
  log(LogLevel::info,
      fmt::format("{} {}{} N={} K={} runs as {} at M={}{}{}", problem.format_name(),
                  info(problem.dtype).name, problem.experts == Experts::none ? "" : " experts",
                  problem.segments[0].size_n, problem.size_k, name_of(plan.path), size_m,
                  plan.reason.empty() ? "" : ": ", plan.reason));
  return plan;
}

Gpu::Timing Gpu::timing(const Problem& problem, bool allows_timing, bool wants_tuning) const {
  // A timing of experts would see only one call's routing. A norm has one fused plan.
  if (!allows_timing || problem.experts != Experts::none || problem.norm) return Timing::none;
  if (wants_tuning) return Timing::configs;
  return times_paths_ ? Timing::paths : Timing::none;
}

const LoadedPlan& Gpu::plan(const Problem& problem, i64 size_m, const Caller& caller) {
  const Timing kind = timing(problem, caller.allows_timing(), caller.wants_tuning());
  const PlanKey key{problem, planned_m(size_m, target_), kind};
  if (const LoadedPlan* const known = plans_.find(key)) return *known;
  const bool is_put_off = kind != Timing::none && driver_->is_capturing(caller.stream());
  return (is_put_off ? captured_plans_ : plans_).find_or_make(key, [&] {
    return make_plan(problem, size_m, kind, caller);
  });
}

const LoadedPlan* Gpu::known_plan(const Problem& problem, i64 size_m, bool allows_timing,
                                  bool wants_tuning) const {
  return plans_.find(
      {problem, planned_m(size_m, target_), timing(problem, allows_timing, wants_tuning)});
}

}  // namespace fpx
