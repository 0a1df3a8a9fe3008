// The state of the launch that is running, which the builtins and the memory hooks share.
#pragma once

#include <deque>
#include <span>
#include <string>

#include "conflict_counter.h"
#include "fiber.h"
#include "launch.h"
#include "lds_history.h"
#include "processor.h"
#include "trace.h"

namespace lanes {

constexpr std::size_t kStackBytes = 256 * kKiB;

struct Lane;
using Wave = std::span<Lane>;

// An instruction that needs the whole wave. It runs once, when every lane has come to it.
using WaveOperation = void (*)(Wave);

enum class Stop { wave_operation, block_barrier, end };

// A direct load to LDS, which lands only when the lane waits for it.
struct Copy {
  const char* from;
  unsigned to;
  unsigned bytes;
};

struct Lane {
  Fiber fiber;
  const char* stack;
  const void* outermost_frame;
  Moment now;
  unsigned products;
  bool has_unreleased_lds;
  std::deque<Copy> copies;

  Stop stop;
  std::uint64_t place;
  WaveOperation operation;
  void* operands;

  Progress progress() const { return {products, now.block_barriers}; }
};

struct Machine {
  const Launch& launch;
  const Processor& processor;
  ConflictCounter conflicts{processor};
  LdsHistory lds{};
  unsigned block_x = 0;
  unsigned block_y = 0;
  // Only a kernel that sets priorities means its waves to meet at different barriers.
  bool waves_take_turns = false;
};

[[gnu::visibility("hidden")]] inline Machine* machine;
[[gnu::visibility("hidden")]] inline Lane* running;

inline CallChain call_chain() { return {*machine->launch.entry, running->outermost_frame}; }

inline void require(Feature feature, const char* builtin) {
  if ((machine->processor.features & feature) == 0) {
    fault(machine->processor.name, " lacks ", builtin);
  }
}

// These stop the running lane, and return once the others have caught up.
void join_wave(WaveOperation operation, void* operands);
void join_block();

}  // namespace lanes
