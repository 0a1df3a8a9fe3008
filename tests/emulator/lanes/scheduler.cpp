// Runs a launch: blocks one after another, and in a block each wave as far as it can go. Waves in
// step would hide a missing barrier.
#include <memory>
#include <mutex>
#include <vector>

#include "machine.h"

namespace lanes {
namespace {

constexpr unsigned kMaxThreads = 1024;

// A lane reports its own faults, since only its stack can tell where it is.
std::string lane_fault;
std::string scheduler_fault;

void stop_at(Stop stop) {
  running->stop = stop;
  running->place = stop == Stop::end ? 0 : call_chain().hash();
  running->fiber.suspend();
  if (!scheduler_fault.empty()) fault(scheduler_fault);
}

void run_lane() {
  running->outermost_frame = __builtin_frame_address(0);
  while (true) {
    try {
      machine->launch.entry->call(machine->launch.arguments);
      if (!running->copies.empty()) fault("LDS race: the kernel ends with a direct load in flight");
    } catch (const Fault& error) {
      std::ostringstream line;
      line << "fault\t" << error.what() << " (thread " << running->now.thread << " of block "
           << machine->block_x << ", " << machine->block_y << ")\t" << error.trace << '\n';
      lane_fault = line.str();
    }
    running->stop = Stop::end;
    running->place = 0;
    running->fiber.suspend();
  }
}

struct Aborted {};

void resume(Lane& lane) {
  running = &lane;
  lane.fiber.resume();
  running = nullptr;
  if (!lane_fault.empty()) throw Aborted{};
}

[[noreturn]] void blame(Lane& waiting, const std::string& message) {
  scheduler_fault = message;
  resume(waiting);
  __builtin_unreachable();
}

void require_same_place(Lane& first, Lane& other) {
  if (first.place == other.place) return;
  Lane& waiting = first.stop == Stop::end ? other : first;
  const Lane& absent = first.stop == Stop::end ? first : other;
  blame(waiting, std::string("divergent ") +
                     (waiting.stop == Stop::block_barrier ? "barrier" : "wave instruction") +
                     ": thread " + std::to_string(absent.now.thread) +
                     (absent.stop == Stop::end ? " has ended" : " waits elsewhere"));
}

void run_wave(Wave wave) {
  while (true) {
    for (Lane& lane : wave) resume(lane);
    machine->conflicts.finish_instructions();
    for (Lane& lane : wave) require_same_place(wave[0], lane);
    if (wave[0].stop != Stop::wave_operation) return;
    try {
      wave[0].operation(wave);
    } catch (const Fault& error) {
      blame(wave[0], error.what());
    }
  }
}

void run_block(std::span<Lane> lanes) {
  const int width = static_cast<int>(machine->processor.lanes);
  machine->lds.reset(machine->launch.shared_bytes);
  for (int thread = 0; Lane& lane : lanes) {
    lane.now = {thread, thread / width, 0, 0};
    lane.products = 0;
    lane.has_unreleased_lds = false;
    ++thread;
  }
  do {
    for (std::size_t first = 0; first < lanes.size(); first += width) {
      run_wave(lanes.subspan(first, width));
    }
    for (Lane& lane : lanes) {
      if (!machine->waves_take_turns || lane.stop != lanes[0].stop)
        require_same_place(lanes[0], lane);
    }
  } while (lanes[0].stop != Stop::end);
  machine->conflicts.finish_block([&](unsigned thread) { return lanes[thread].progress(); });
}

std::string run(const Launch& launch) {
  Machine state{launch, find_processor(launch.processor)};
  machine = &state;
  if (launch.threads == 0 || launch.threads > kMaxThreads ||
      launch.threads % state.processor.lanes != 0) {
    fault("a block of ", launch.threads, " threads is not whole waves of ", launch.processor);
  }
  if (launch.shared_bytes > state.processor.lds_bytes) {
    fault(launch.processor, " lacks ", launch.shared_bytes, " bytes of LDS");
  }

  // Staggered, or the tops of all stacks would compete for one set of the host's cache.
  constexpr std::size_t kStackStride = kStackBytes + 1088;
  static const auto stacks = std::make_unique_for_overwrite<char[]>(kMaxThreads * kStackStride);
  std::vector<Lane> lanes(launch.threads);
  for (char* stack = stacks.get(); Lane& lane : lanes) {
    lane.stack = stack;
    lane.fiber.prepare(run_lane, {stack, kStackBytes});
    stack += kStackStride;
  }
  for (state.block_y = 0; state.block_y < launch.grid_y; ++state.block_y) {
    for (state.block_x = 0; state.block_x < launch.grid_x; ++state.block_x) run_block(lanes);
  }
  return state.conflicts.report();
}

}  // namespace

Fault::Fault(const std::string& message)
    : std::runtime_error(message), trace(running != nullptr ? call_chain().text() : "") {}

void join_wave(WaveOperation operation, void* operands) {
  running->operation = operation;
  running->operands = operands;
  stop_at(Stop::wave_operation);
}

void join_block() { stop_at(Stop::block_barrier); }

const char* emulator_run(const Launch* launch) {
  static std::mutex mutex;
  thread_local std::string report;
  const std::scoped_lock lock(mutex);
  lane_fault.clear();
  scheduler_fault.clear();
  try {
    report = run(*launch);
  } catch (const Aborted&) {
    report = lane_fault;
  } catch (const Fault& error) {
    report = std::string("fault\t") + error.what() + "\t\n";
  }
  return report.c_str();
}

}  // namespace lanes
