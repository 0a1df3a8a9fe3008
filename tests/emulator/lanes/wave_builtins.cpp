// The builtins by which threads know their place, wait for one another and trade values.
#include <string_view>

#include "builtins.h"
#include "machine.h"

using namespace lanes;

namespace {

struct Exchange {
  unsigned source_lane;
  int given;
  int taken;
};

int read_lane(unsigned source_lane, int value) {
  Exchange exchange{source_lane, value, 0};
  join_wave(
      [](Wave wave) {
        for (Lane& lane : wave) {
          auto& own = *static_cast<Exchange*>(lane.operands);
          own.taken = static_cast<Exchange*>(wave[own.source_lane % wave.size()].operands)->given;
        }
      },
      &exchange);
  return exchange.taken;
}

// The first word of each upper `half` lanes changes places with the second word of the lower ones.
Words2 swap_lanes(unsigned first, unsigned second, unsigned half) {
  require(kLaneSwaps, "permlane_swap");
  const unsigned lane = running->now.thread % machine->processor.lanes;
  const bool is_upper = (lane & half) != 0;
  const unsigned taken = read_lane(lane ^ half, static_cast<int>(is_upper ? first : second));
  return is_upper ? Words2{taken, second} : Words2{first, taken};
}

}  // namespace

void lanes::trap() { fault("the kernel trapped"); }

unsigned __builtin_amdgcn_workitem_id_x() { return running->now.thread; }
unsigned __builtin_amdgcn_workgroup_id_x() { return machine->block_x; }
unsigned __builtin_amdgcn_workgroup_id_y() { return machine->block_y; }
unsigned short __builtin_amdgcn_workgroup_size_x() { return machine->launch.threads; }

// It counts threads, not blocks.
unsigned __builtin_amdgcn_grid_size_x() { return machine->launch.grid_x * machine->launch.threads; }

void __builtin_amdgcn_fence(int order, const char* scope, ...) {
  if (order != __ATOMIC_ACQUIRE && scope != std::string_view("wavefront")) {
    running->has_unreleased_lds = false;
  }
}

void __builtin_amdgcn_s_barrier() {
  // The instruction alone does not wait for the wave's accesses in flight.
  if (running->has_unreleased_lds) fault("LDS race: a block barrier with no release fence");
  join_block();
  ++running->now.block_barriers;
}

void __builtin_amdgcn_s_setprio(short) { machine->waves_take_turns = true; }

void __builtin_amdgcn_wave_barrier() {
  join_wave([](Wave) {}, nullptr);
  ++running->now.wave_barriers;
}

void __builtin_amdgcn_sched_barrier(int) {}
void __builtin_amdgcn_sched_group_barrier(int, int, int) {}

Words2 __builtin_amdgcn_permlane16_swap(unsigned first, unsigned second, bool, bool) {
  return swap_lanes(first, second, 16);
}

Words2 __builtin_amdgcn_permlane32_swap(unsigned first, unsigned second, bool, bool) {
  return swap_lanes(first, second, 32);
}

int __builtin_amdgcn_readfirstlane(int value) { return read_lane(0, value); }

int __builtin_amdgcn_ds_bpermute(int byte_address, int value) {
  return read_lane(static_cast<unsigned>(byte_address) / 4, value);
}
