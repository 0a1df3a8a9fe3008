// An OpenMP loop ends when all its threads have arrived, and each spins for milliseconds before it
// sleeps. If another process shares the cores, the spinners keep the late threads from running, and
// every loop of torch's or ours lasts a time slice of the scheduler. We notice that from the times
// of our own loops, and then have the threads sleep at once.
#include "csrc/ops/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <system_error>
#include <thread>
#include <utility>

#include "csrc/base/log.h"

namespace fpx::ops {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Clock::duration kAllowedLoss = std::chrono::milliseconds(20);
// One loop counts for no more, so that a stray stall changes nothing.
constexpr Clock::duration kLargestStall = kAllowedLoss / 4;
// Afterwards the threads spin again, which is faster if the cores have become free.
constexpr Clock::duration kTimeWithoutSpinning = std::chrono::seconds(3);
// torch's default is a thread for each core, and a core may count as two CPUs.
constexpr int kIdleTeams = 2;

// libgomp reads OMP_WAIT_POLICY only as it loads. But its manual says, under GOMP_SPINCOUNT, that
// it hardly spins while it has more threads than CPUs. Each thread that runs a loop gets a team of
// its own, which sleeps until that thread ends.
void hold_idle_team(Clock::time_point until, std::promise<void> has_team) {
  torch_parallel_for(0, 2, 1, [](std::int64_t, std::int64_t, void*) {}, nullptr);
  has_team.set_value();
  std::this_thread::sleep_until(until);
}

void stop_spinning(Clock::time_point now) {
  static std::atomic<Clock::time_point> stopped_until;
  const Clock::time_point until = now + kTimeWithoutSpinning;
  Clock::time_point last = stopped_until;
  if (now < last || !stopped_until.compare_exchange_strong(last, until)) return;
  try {
    for (int i = 0; i < kIdleTeams; ++i) {
      std::promise<void> has_team;
      const std::future<void> started = has_team.get_future();
      std::thread(hold_idle_team, until, std::move(has_team)).detach();
      started.wait();  // The process must not exit while that thread is inside torch.
    }
  } catch (const std::system_error&) {
    return;  // The process may start no more threads, and works without them.
  }
  if (is_first_time("the CPU's threads stop spinning")) {
    log(LogLevel::info, "the CPU's cores are shared, so torch's threads sleep while they wait");
  }
}

struct TimedLoop {
  RangeFunction function;
  void* context;
  std::atomic<Clock::rep> work = 0;  // what one thread would have taken

  static void run(std::int64_t first, std::int64_t end, void* self) {
    TimedLoop& loop = *static_cast<TimedLoop*>(self);
    const auto start = Clock::now();
    loop.function(first, end, loop.context);
    loop.work += (Clock::now() - start).count();
  }
};

}  // namespace

int thread_count() {
  std::uint32_t threads = 1;
  check(torch_get_num_threads(&threads), "count its threads");
  return static_cast<int>(threads);
}

void run_ranges(i64 count, i64 grain, RangeFunction function, void* context) {
  if (count <= grain || thread_count() == 1) {
    if (count > 0) function(0, count, context);
    return;
  }
  TimedLoop loop{function, context};
  const auto start = Clock::now();
  check(torch_parallel_for(0, count, grain, TimedLoop::run, &loop), "run a parallel loop");
  const auto now = Clock::now();

  // How far this thread's recent loops are behind what it would have done alone.
  thread_local Clock::duration loss{};
  const Clock::duration stall = now - start - Clock::duration(loop.work);
  loss = std::max(loss + std::min(stall, kLargestStall), Clock::duration::zero());
  if (loss > kAllowedLoss) {
    loss = {};
    stop_spinning(now);
  }
}

}  // namespace fpx::ops
