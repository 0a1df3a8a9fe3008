#include "csrc/dispatch/gpu.h"

#include <fmt/format.h>

#include <stdexcept>
#include <utility>
#include <vector>

#include "codegen/plain_emitter.h"
#include "codegen/requantize_emitter.h"
#include "csrc/base/environment.h"
#include "csrc/base/log.h"
#include "csrc/cache/notes.h"
#include "csrc/check/check.h"
#include "csrc/dispatch/budget.h"
#include "csrc/runtime/activity.h"
#include "csrc/runtime/build.h"
#include "csrc/runtime/compiler.h"

namespace fpx {
namespace {

std::string binary_of(const KernelSource& source) { return build(source).entry.binary; }

}  // namespace

Target target_in_use(std::string_view name) {
  const Target target = parse_target(name);
  return environment_switch("FPX_HOPPER").value_or(true) ? target : without_hopper(target);
}

Gpu::Gpu(std::unique_ptr<Driver> driver)
    : driver_(std::move(driver)),
      description_(driver_->describe()),
      target_(target_in_use(description_.target)),
      times_paths_(times_paths(target_)) {}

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
      fmt::format("a kernel cannot be loaded or checked while a graph is captured. Run the "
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

const LoadedKernel* Gpu::dequantizer(const Problem& problem, const Caller& caller) {
  return dequantizers_.find_or_make(
      problem, [&] { return load_checked(emit_dequantize(problem, target_), caller); });
}

const LoadedKernel* Gpu::requantizer(const Problem& problem, const Caller& caller) {
  return requantizers_.find_or_make(
      problem, [&] { return load_checked(emit_requantize(problem, target_), caller); });
}

const LoadedKernel* Gpu::rounder(const Problem& problem, const Caller& caller) {
  return rounders_.find_or_make(
      problem, [&] { return load_checked(emit_round_tokens(problem, target_), caller); });
}

const LoadedKernel* Gpu::gatherer(const Problem& problem, const Caller& caller) {
  return gatherers_.find_or_make(
      problem, [&] { return load_checked(emit_gather(problem, target_), caller); });
}

const LoadedKernel* Gpu::converter(Kind conversion, const Format& format, Dtype dtype,
                                   const Caller& caller) {
  return converters_.find_or_make({conversion, &format, dtype}, [&] {
    return load_checked(emit_conversion(conversion, format, target_, dtype), caller);
  });
}

}  // namespace fpx
