// One GPU, with the kernels that are loaded on it and the plans that use them.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "csrc/dispatch/memo.h"
#include "csrc/runtime/caller.h"

namespace fpx {

// parse_target, under FPX_HOPPER.
Target target_in_use(std::string_view name);

// At its first use a kernel is built, loaded and checked, and one that fails its check is never
// handed out. Later calls neither format, hash nor allocate. Any thread may call.
class Gpu {
 public:
  static Gpu& get(Vendor vendor, int ordinal);

  const Driver& driver() const { return *driver_; }
  const Target& target() const { return target_; }
  const DeviceDescription& description() const { return description_; }

  const LoadedPlan& plan(const Problem& problem, i64 size_m, const Caller& caller);
  // The plan that a call has already settled on, if one has.
  const LoadedPlan* known_plan(const Problem& problem, i64 size_m, bool allows_timing,
                               bool wants_tuning) const;

  // Null if the kernel is wrong on this GPU.
  const LoadedKernel* dequantizer(const Problem& problem, const Caller& caller);
  const LoadedKernel* requantizer(const Problem& problem, const Caller& caller);
  const LoadedKernel* rounder(const Problem& problem, const Caller& caller);
  const LoadedKernel* gatherer(const Problem& problem, const Caller& caller);

  const LoadedKernel* converter(Kind conversion, const Format& format, Dtype dtype,
                                const Caller& caller);

  // Neither checked nor remembered: for tuning, for tests, and for the check itself.
  LoadedKernel load_unchecked(const KernelSource& source);

 private:
  enum class Timing : std::uint8_t { none, paths, configs };
  using PlanKey = std::tuple<Problem, i64, Timing>;

  explicit Gpu(std::unique_ptr<Driver> driver);

  LoadedKernel load(const KernelSource& source, std::string binary);
  std::string machine_key(std::string_view subject) const;
  void require_no_capture(const KernelSource& source, const Caller& caller) const;
  const LoadedKernel* load_checked(const KernelSource& source, const Caller& caller);
  bool is_loaded(const KernelSource& source) const;
  bool has_time_for(const PlanSource& source) const;
  Timing timing(const Problem& problem, bool allows_timing, bool wants_tuning) const;

  // If there is none, it says why in `obstacle`, unless that holds an earlier reason.
  std::optional<LoadedPlan> load_plan(const PlanSource& source, const Caller& caller,
                                      std::string_view& obstacle);
  LoadedPlan first_working_plan(const std::vector<PlanSource>& order, const Caller& caller);
  std::pair<std::vector<LoadedPlan>, bool> warm_up(const std::vector<PlanSource>& order,
                                                   const Caller& caller);
  LoadedPlan timed_plan(std::vector<PlanSource> order, i64 size_m, const Caller& caller);
  LoadedPlan make_plan(const Problem& problem, i64 size_m, Timing timing, const Caller& caller);

  std::unique_ptr<Driver> driver_;
  DeviceDescription description_;
  Target target_;
  bool times_paths_;

  Memo<std::string, std::optional<LoadedKernel>> kernels_;  // by source
  Memo<PlanKey, LoadedPlan> plans_;
  Memo<PlanKey, LoadedPlan> captured_plans_;  // which serve only captures, until a call is timed
  Memo<Problem, const LoadedKernel*> dequantizers_;
  Memo<Problem, const LoadedKernel*> requantizers_;
  Memo<Problem, const LoadedKernel*> rounders_;
  Memo<Problem, const LoadedKernel*> gatherers_;

  Memo<std::tuple<Kind, const Format*, Dtype>, const LoadedKernel*> converters_;
  std::mutex binaries_mutex_;
  std::list<std::string> binaries_;  // a runtime may read its code object late
};

}  // namespace fpx
