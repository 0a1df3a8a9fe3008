#include "csrc/dispatch/timing.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "csrc/base/log.h"

namespace fpx {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;

// Times one call at a time, each after fills that evict the weight from the caches.
//
// The fills also keep the GPU busy while the host queues the call, so that no gap between two
// launches is counted. If the GPU got to the call too soon, it is timed again after twice as many.
class ColdTimer {
 public:
  // A cache does not always evict its oldest line, so a fill is twice its size. A short fill would
  // not outlast its own launch.
  ColdTimer(const Family& family, const Driver& driver, const Caller& caller)
      : driver_(driver),
        caller_(caller),
        bytes_(std::max(2 * family.cache_mib, 128) * kMiB),
        buffer_(caller.allocate(bytes_)),
        warm_(caller.activations()) {
    // Their copy takes as much of the cache again.
    warm_ = warm_.first(std::min(warm_.size(), family.cache_mib * kMiB / 2));
  }

  float milliseconds(const LoadedPlan& plan) {
    // Beyond this the plan waits for the GPU, or launches are serialized, and the gaps are real.
    constexpr int kMostFills = 64;
    Stream stream = caller_.stream();
    for (;; fills_ *= 2) {
      for (int i = 0; i < fills_; ++i) driver_.fill(buffer_.get(), 0x5A, bytes_, stream);
      if (!warm_.empty()) driver_.copy(buffer_.get(), warm_, stream);
      const Interval taken = driver_.time([&] { caller_.run(plan); }, stream);
      if (taken.was_queued_ahead || fills_ == kMostFills) return taken.milliseconds;
    }
  }

 private:
  const Driver& driver_;
  const Caller& caller_;
  std::size_t bytes_;
  DeviceMemory buffer_;
  std::span<const u8> warm_;
  int fills_ = 1;
};

// The plans take turns, so that a clock that is still rising favours none. HIP can report a short
// interval as too short or even negative, and another process can make it too long.
std::vector<float> median_times(const std::vector<LoadedPlan>& plans, ColdTimer timer, int rounds) {
  std::vector<std::vector<float>> times(plans.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < plans.size(); ++i) {
      if (const float taken = timer.milliseconds(plans[i]); taken > 0) times[i].push_back(taken);
    }
  }
  std::vector<float> medians;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    if (2 * std::ssize(times[i]) <= rounds) {
      throw std::runtime_error(fmt::format("the GPU gave no valid time for {}", plans[i].label()));
    }
    std::ranges::sort(times[i]);
    medians.push_back(times[i][times[i].size() / 2]);
  }
  return medians;
}

}  // namespace

const LoadedPlan* fastest(const std::vector<LoadedPlan>& plans, const Family& family,
                          const Driver& driver, const Caller& caller) {
  std::vector<float> times;
  try {
    times = median_times(plans, {family, driver, caller}, caller.wants_tuning() ? 15 : 7);
  } catch (const std::runtime_error& error) {
    log(LogLevel::warning,
        fmt::format("the default path runs, as a timing failed: {}", error.what()));
    return nullptr;
  }
  for (std::size_t i = 0; i < plans.size(); ++i) {
    log(LogLevel::info, fmt::format("{} takes {:.1f} us", plans[i].label(), 1000 * times[i]));
  }
  // Another plan must beat the default clearly, so that noise does not decide.
  constexpr float kClearWin = 0.97F;
  const auto best = std::ranges::min_element(times);
  return &plans[*best < kClearWin * times.front() ? best - times.begin() : 0];
}

}  // namespace fpx
