#include "csrc/runtime/gpu.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <stdexcept>
#include <utility>
#include <vector>

#include "csrc/check/check.h"
#include "csrc/runtime/build.h"
#include "csrc/runtime/compiler.h"
#include "csrc/runtime/disk_cache.h"
#include "csrc/runtime/environment.h"
#include "csrc/runtime/log.h"

namespace fpx {
namespace {

constexpr std::string_view kPassed = "passed";
constexpr std::string_view kFailed = "failed: ";

void warn_once_of_unwritable_cache(const std::string& reason) {
  static std::atomic_flag warned;
  if (warned.test_and_set()) return;
  log(LogLevel::warning,
      fmt::format("kernels are kept in memory only, and will be compiled again: {}", reason));
}

void remember(const std::string& key, std::string_view note) {
  try {
    write_note(key, note);
  } catch (const std::runtime_error& error) {
    warn_once_of_unwritable_cache(error.what());
  }
}

std::string binary_of(const KernelSource& source) {
  BuiltKernel built = build(source);
  if (!built.write_error.empty()) warn_once_of_unwritable_cache(built.write_error);
  return std::move(built.entry.binary);
}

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
  Path path;
  KernelSource source;
  std::string config;
};

Candidate candidate(Path path, const Problem& problem, const Target& target, i64 tokens) {
  if (path == Path::small_m) {
    const Config config = choose_config(problem, target, tokens);
    return {path, emit_small_m(problem, config, target), describe(config)};
  }
  if (path == Path::tiled) {
    const TiledConfig config = choose_tiled_config(problem, target, tokens);
    return {path, emit_tiled(problem, config, target), describe(config)};
  }
  const i64 rows = problem.segments[0].rows;
  return {path, emit_dequantize(*problem.format, problem.dtype, rows, problem.depth, target), ""};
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
      const std::string fault = find_fault(source, *loaded, *driver_, caller);
      verdict = fault.empty() ? std::string(kPassed) : std::string(kFailed) + fault;
      remember(key, verdict);
      log(LogLevel::debug, fmt::format("checked {}: {}", describe(source), verdict));
    }
    if (verdict == kPassed) return loaded;
    warn_of_fallback("gives wrong results on",
                     fmt::format("{}. The verdict is in the cache's {}.fpxn", verdict, key));
    return std::nullopt;
  });
  return kernel ? &*kernel : nullptr;
}

Plan Gpu::make_plan(const Problem& problem, i64 tokens, bool timed, const Caller& caller) {
  std::vector<Candidate> candidates;
  std::string subject = fmt::format("{} {}", token_class(tokens),
                                    compiler_for(target_.family->vendor).recipe(target_));
  for (const Path path : paths(problem, target_, tokens)) {
    subject += candidates.emplace_back(candidate(path, problem, target_, tokens)).source.text;
  }
  const Path default_path = candidates.front().path;
  const std::string key = machine_key(subject);
  const std::string winner = timed ? read_note(key) : "";
  const auto has_won = [&](const Candidate& each) { return name_of(each.path) == winner; };
  const bool needs_timing =
      timed && candidates.size() > 1 && std::ranges::none_of(candidates, has_won);
  if (needs_timing) require_no_capture(candidates.front().source, caller);
  if (const auto won = std::ranges::find_if(candidates, has_won); won != candidates.end()) {
    std::rotate(candidates.begin(), won, won + 1);
  }

  std::vector<Plan> plans;
  bool any_failed = false;
  for (const Candidate& each : candidates) {
    const bool is_fused = each.path != Path::vendor_gemm;
    const LoadedKernel* const kernel = is_fused ? load_checked(each.source, caller) : nullptr;
    if (is_fused && kernel == nullptr) {
      any_failed = any_failed || plans.empty();
      continue;
    }
    plans.push_back({each.path, kernel, each.config, ""});
    if (!needs_timing) break;
  }

  const bool is_fair = plans.size() > 1 && warm_up(plans, caller);
  Plan plan = plans.size() > 1 ? fastest(plans, *driver_, caller) : plans.front();
  if (is_fair) remember(key, name_of(plan.path));
  if (any_failed) {
    plan.reason = "a faster kernel failed its check on this GPU";
  } else if (plan.path != default_path) {
    plan.reason = "it was the fastest when timed on this GPU";
  }
  log(LogLevel::info,
      fmt::format("{} {} N={} K={} runs as {} at M={}{}{}", problem.format->name,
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

const LoadedKernel* Gpu::converter(Conversion conversion, const Format& format,
                                   const Caller& caller) {
  return converters_.find_or_make({conversion, &format}, [&] {
    return load_checked(emit_conversion(conversion, format, target_), caller);
  });
}

}  // namespace fpx
