#include "csrc/runtime/gpu.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>
#include <vector>

#include "csrc/cache/notes.h"
#include "csrc/check/check.h"
#include "csrc/runtime/activity.h"
#include "csrc/runtime/build.h"
#include "csrc/runtime/compiler.h"
#include "csrc/runtime/environment.h"
#include "csrc/runtime/log.h"

namespace fpx {
namespace {

constexpr std::string_view kLostKernel =
    "a faster kernel did not compile or failed its check on this GPU";
constexpr std::string_view kWonTiming = "it was the fastest when timed on this GPU";

std::string binary_of(const KernelSource& source) { return build(source).entry.binary; }

bool times_paths(const Family& family) {
  const std::string setting = environment("FPX_TIMING");
  if (setting.empty()) return !family.was_timed;
  if (setting != "0" && setting != "1") {
    throw std::invalid_argument(fmt::format("FPX_TIMING is 0 or 1, not {:?}", setting));
  }
  log(LogLevel::info, fmt::format("FPX_TIMING={} is in force", setting));
  return setting == "1";
}

// Runs each plan once, which lets the vendor's library set itself up, and drops those that cannot
// run: dequantizing may need more memory than there is. Returns whether all ran.
bool warm_up(std::vector<Plan>& plans, const Caller& caller) {
  std::vector<Plan> able;
  for (const Plan& plan : plans) {
    try {
      caller.run(plan);
      able.push_back(plan);
    } catch (const std::runtime_error& error) {
      if (able.empty() && &plan == &plans.back()) throw;
      log(LogLevel::warning,
          fmt::format("the {} path is left out of a timing: {}", name_of(plan.path), error.what()));
    }
  }
  return std::exchange(plans, able).size() == able.size();
}

// They take turns, so that a clock that is still rising favours none. A later plan must win
// clearly, so that noise does not decide.
const Plan& fastest(const std::vector<Plan>& plans, const Driver& driver, const Caller& caller) {
  constexpr int kRounds = 4;
  constexpr int kCalls = 2;
  constexpr float kClearWin = 0.95F;
  std::vector<float> least(plans.size(), std::numeric_limits<float>::infinity());
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t i = 0; i < plans.size(); ++i) {
      const auto calls = [&] {
        for (int call = 0; call < kCalls; ++call) caller.run(plans[i]);
      };
      least[i] = std::min(least[i], driver.milliseconds(calls, caller.stream()) / kCalls);
    }
  }
  std::size_t best = 0;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    log(LogLevel::info, fmt::format("{} takes {:.1f} us", name_of(plans[i].path), 1000 * least[i]));
    if (least[i] < kClearWin * least[best]) best = i;
  }
  return plans[best];
}

struct Candidate {
  KernelSource source;
  std::string config;
};

Candidate candidate(Path path, const Problem& problem, const Target& target, i64 tokens) {
  if (path == Path::small_m) {
    const Config config = choose_config(problem, target, tokens);
    return {emit_small_m(problem, config, target), describe(config)};
  }
  if (path == Path::tiled) {
    const TiledConfig config = choose_tiled_config(problem, target, tokens);
    return {emit_tiled(problem, config, target), describe(config)};
  }
  return {emit_dequantize(problem, 0, target), ""};
}

}  // namespace

Gpu::Gpu(std::unique_ptr<Driver> driver)
    : driver_(std::move(driver)),
      description_(driver_->describe()),
      target_(parse_target(description_.target)),
      times_paths_(times_paths(*target_.family)) {}

Gpu& Gpu::get(Vendor vendor, int ordinal) {
  // Never destroyed: another thread may still launch while the process exits.
  static auto& gpus = *new Memo<std::pair<Vendor, int>, std::unique_ptr<Gpu>>;
  return *gpus.find_or_make({vendor, ordinal}, [&] {
    return std::unique_ptr<Gpu>(
        new Gpu(vendor == Vendor::amd ? open_hip_device(ordinal) : open_cuda_device(ordinal)));
  });
}

LoadedKernel Gpu::load(const KernelSource& source, std::string binary) {
  std::unique_lock lock(binaries_mutex_);
  const std::string& kept = binaries_.emplace_back(std::move(binary));
  lock.unlock();
  return {driver_->load(source, kept), source.launch};
}

LoadedKernel Gpu::load_unchecked(const KernelSource& source) {
  return load(source, binary_of(source));
}

std::string Gpu::machine_key(std::string_view subject) const {
  return cache_key(
      fmt::format("{}; {}; {}", description_.name, description_.target, description_.runtime),
      subject);
}

void Gpu::require_no_capture(const KernelSource& source, const Caller& caller) const {
  if (!driver_->is_capturing(caller.stream())) return;
  throw std::runtime_error(
      fmt::format("a kernel cannot be loaded, checked or timed while a graph is captured. Run the "
                  "same call once before the capture, as a warm-up. It needs {}",
                  describe(source)));
}

const LoadedKernel* Gpu::load_checked(const KernelSource& source, const Caller& caller) {
  const auto warn_of_fallback = [&](std::string_view fault, std::string_view details) {
    log(LogLevel::warning,
        fmt::format(
            "a kernel {} {}, so a slower path takes its place. Please report this, with the "
            "output of `fpx doctor` and `fpx check`. {} {}",
            fault, description_.name, describe(source), details));
  };
  const auto& kernel = kernels_.find_or_make(source.text, [&]() -> std::optional<LoadedKernel> {
    require_no_capture(source, caller);
    std::string binary;
    try {
      binary = binary_of(source);
    } catch (const CompileError& error) {
      warn_of_fallback("does not compile for", error.what());
      return std::nullopt;
    }
    const std::string key = machine_key(fmt::format("check {} {}", kCheckVersion, binary));
    std::string verdict = read_note(key);
    std::optional<LoadedKernel> loaded;
    if (!verdict.starts_with(kFailed)) loaded = load(source, std::move(binary));
    if (loaded && verdict != kPassed) {
      const Stopwatch checking;
      const std::string fault = find_fault(source, *loaded, *driver_, caller);
      checking.count_as("checked");
      verdict = fault.empty() ? std::string(kPassed) : std::string(kFailed) + fault;
      write_note(key, verdict, subject_of_note(source, description_.name));
      log(LogLevel::debug, fmt::format("checked {}: {}", describe(source), verdict));
    }
    if (verdict == kPassed) return loaded;
    warn_of_fallback("gives wrong results on",
                     verdict + ". `fpx cache prune --failed-checks` has it checked again");
    return std::nullopt;
  });
  return kernel ? &*kernel : nullptr;
}

std::optional<Plan> Gpu::load_plan(Path path, const Problem& problem, i64 tokens,
                                   const Caller& caller) {
  if (path == Path::vendor_gemm) return Plan{path, nullptr, "", ""};
  const Candidate fused = candidate(path, problem, target_, tokens);
  const LoadedKernel* const kernel = load_checked(fused.source, caller);
  if (kernel == nullptr) return std::nullopt;
  return Plan{path, kernel, fused.config, ""};
}

Plan Gpu::first_working_plan(const std::vector<Path>& order, const Problem& problem, i64 tokens,
                             const Caller& caller) {
  for (const Path path : order) {
    if (std::optional<Plan> plan = load_plan(path, problem, tokens, caller)) {
      if (path != order.front()) plan->reason = kLostKernel;
      return *plan;
    }
  }
  throw std::logic_error("the vendor's GEMM is missing from the paths");
}

Plan Gpu::timed_plan(std::vector<Path> order, const Problem& problem, i64 tokens,
                     const Caller& caller) {
  const Path default_path = order.front();
  std::string subject = fmt::format("{} {}", token_class(tokens),
                                    compiler_for(target_.family->vendor).recipe(target_));
  for (const Path path : order) subject += candidate(path, problem, target_, tokens).source.text;
  const std::string key = machine_key(subject);

  const std::string winner = read_note(key);
  const auto won = std::ranges::find(order, winner, [](Path path) { return name_of(path); });
  if (won != order.end()) {
    std::rotate(order.begin(), won, won + 1);
    Plan plan = first_working_plan(order, problem, tokens, caller);
    if (plan.reason.empty() && plan.path != default_path) plan.reason = kWonTiming;
    return plan;
  }

  const KernelSource usual = candidate(default_path, problem, target_, tokens).source;
  require_no_capture(usual, caller);
  std::vector<Plan> plans;
  for (const Path path : order) {
    if (const auto plan = load_plan(path, problem, tokens, caller)) plans.push_back(*plan);
  }
  const bool default_works = plans.front().path == default_path;
  const Stopwatch timing;
  const bool is_fair = plans.size() > 1 && warm_up(plans, caller);
  Plan plan = plans.size() > 1 ? fastest(plans, *driver_, caller) : plans.front();
  timing.count_as("timed");
  if (is_fair) write_note(key, name_of(plan.path), subject_of_note(usual, description_.name));
  if (!default_works) {
    plan.reason = kLostKernel;
  } else if (plan.path != default_path) {
    plan.reason = plans.front().path == default_path ? kWonTiming : "the usual path could not run";
  }
  return plan;
}

Plan Gpu::make_plan(const Problem& problem, i64 tokens, bool timed, const Caller& caller) {
  const std::vector<Path> order = paths(problem, target_, tokens);
  Plan plan = timed && order.size() > 1 ? timed_plan(order, problem, tokens, caller)
                                        : first_working_plan(order, problem, tokens, caller);
  log(LogLevel::info,
      fmt::format("{} {} N={} K={} runs as {} at M={}{}{}", problem.format_name(),
                  info(problem.dtype).name, problem.segments[0].rows, problem.depth,
                  name_of(plan.path), tokens, plan.reason.empty() ? "" : ": ", plan.reason));
  return plan;
}

const Plan& Gpu::plan(const Problem& problem, i64 tokens, const Caller& caller) {
  const bool timed = times_paths_ && caller.allows_timing();
  return plans_.find_or_make({problem, token_class(tokens), timed},
                             [&] { return make_plan(problem, tokens, timed, caller); });
}

const Plan* Gpu::known_plan(const Problem& problem, i64 tokens, bool allows_timing) const {
  return plans_.find({problem, token_class(tokens), times_paths_ && allows_timing});
}

const LoadedKernel* Gpu::dequantizer(const Problem& problem, const Caller& caller) {
  return dequantizers_.find_or_make(problem, [&] {
    return load_checked(candidate(Path::vendor_gemm, problem, target_, 0).source, caller);
  });
}

bool Gpu::has_lost_dequantizer(Problem problem) const {
  problem.segments = SegmentShapes({problem.segments[0].rows, false});
  const auto* const known = dequantizers_.find(problem);
  return known != nullptr && *known == nullptr;
}

const LoadedKernel* Gpu::converter(Conversion conversion, const Format& format, Dtype dtype,
                                   const Caller& caller) {
  return converters_.find_or_make({conversion, &format, dtype}, [&] {
    return load_checked(emit_conversion(conversion, format, target_, dtype), caller);
  });
}

}  // namespace fpx
