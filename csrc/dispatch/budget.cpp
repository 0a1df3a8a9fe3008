#include "csrc/dispatch/budget.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <limits>

#include "csrc/base/environment.h"
#include "csrc/base/log.h"
#include "csrc/runtime/activity.h"

namespace fpx {
namespace {

// Work that has started is finished, so each kind stops short of the limit by its longest piece.
// Compiles stop first, which also leaves time for the kernels that are compiled already.
constexpr double kLimitSeconds = 60;
constexpr double kLongestCompile = 20;
constexpr double kLongestTiming = 5;

constexpr double kQuietSeconds = 5;

std::atomic<double> seconds_spent{0};
std::atomic<double> seconds_shown{0};

double seconds_left(double margin) {
  if (environment_switch("FPX_TIMING").value_or(false)) {
    return std::numeric_limits<double>::infinity();
  }
  return std::max(kLimitSeconds - margin - seconds_spent, 0.0);
}

}  // namespace

bool times_paths(const Target& target) {
  return environment_switch("FPX_TIMING").value_or(!target.family->was_timed);
}

double seconds_left_to_compile() { return seconds_left(kLongestCompile); }

double seconds_left_to_time() { return seconds_left(kLongestTiming); }

void spend_on_timing(double seconds) { seconds_spent += seconds; }

void show_timing_progress() {
  const double spent = seconds_spent;
  if (spent < seconds_shown + kQuietSeconds) return;
  seconds_shown = spent;
  log(LogLevel::progress,
      fmt::format("timing kernels on this GPU, once for each shape: {} done, {:.0f} s so far",
                  activity()["timed"].first, spent));
}

void warn_that_time_is_up() {
  if (!is_first_time("the timing's time is up")) return;
  log(LogLevel::warning,
      fmt::format("this process may spend {:.0f} s on timing kernels, so some layers may not get "
                  "their fastest. The next run goes on from here, and FPX_TIMING=1 lifts the limit",
                  kLimitSeconds));
}

}  // namespace fpx
