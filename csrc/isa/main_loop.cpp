#include "csrc/isa/main_loop.h"

#include <algorithm>
#include <set>
#include <span>
#include <stdexcept>

#include "csrc/isa/listing.h"

namespace fpx::isa {
namespace {

// From the target of a backward branch to that branch.
using Body = std::span<const Instruction>;

// For which a load is followed. No kernel asks for its weights further ahead.
constexpr std::size_t kPasses = 4;

// A compiler also branches backward to a block that it has merely placed earlier.
bool is_cycle(Body body) {
  std::set<std::int64_t> targets;
  bool reached = true;
  for (const Instruction& instruction : body.first(body.size() - 1)) {
    reached = reached || targets.contains(instruction.address);
    if (reached && instruction.branch_target) targets.insert(*instruction.branch_target);
    reached = reached && instruction.falls_through();
  }
  return reached || targets.contains(body.back().address);
}

bool stores_results(const Instruction& instruction) {
  const std::string& mnemonic = instruction.operations.front().mnemonic;
  return mnemonic.starts_with("global_store") || mnemonic.starts_with("flat_store");
}

// Follows the loaded value through the registers that depend on it.
bool reaches_a_multiply(Body body, std::size_t load) {
  Registers holders = body[load].operations.front().written;
  for (std::size_t i = load + 1; i < load + kPasses * body.size() && holders.any(); ++i) {
    // Both halves of a pair read before either writes.
    const Registers before = holders;
    for (const Operation& operation : body[i % body.size()].operations) {
      const bool depends = (operation.read & before).any();
      if (depends && operation.multiplies()) return true;
      holders = depends ? holders | operation.written : holders & ~operation.written;
    }
  }
  return false;
}

// Loads complete in order, so a wait ends all but the latest few.
int multiplies_in_flight(Body body, std::size_t load) {
  int later_loads = 0;
  int multiplies = 0;
  for (std::size_t i = load + 1; i < load + kPasses * body.size(); ++i) {
    for (const Operation& operation : body[i % body.size()].operations) {
      if (const auto left = operation.loads_left(); left && *left <= later_loads) return multiplies;
      // RDNA4 counts the invalidation after a barrier as a load.
      later_loads += operation.loaded_bytes() > 0 || operation.mnemonic == "global_inv";
      multiplies += operation.multiplies();
    }
  }
  return multiplies;
}

void count_weight_loads(Body body, MainLoop& loop) {
  for (std::size_t i = 0; i < body.size(); ++i) {
    const Operation& load = body[i].operations.front();
    const int bytes = load.loaded_bytes();
    if (bytes == 0 || load.mnemonic.starts_with("scratch_") || !reaches_a_multiply(body, i)) {
      continue;
    }
    const int in_flight = multiplies_in_flight(body, i);
    const bool first = loop.weight_loads++ == 0;
    loop.weight_bytes += bytes;
    loop.narrowest_weight_load = first ? bytes : std::min(loop.narrowest_weight_load, bytes);
    loop.multiplies_in_flight = first ? in_flight : std::min(loop.multiplies_in_flight, in_flight);
  }
}

int& counter(MainLoop& loop, Kind kind) {
  switch (kind) {
    case Kind::matrix:
    case Kind::dot:
      return loop.matrix;
    case Kind::vector:
      return loop.vector;
    case Kind::lds:
      return loop.lds;
    case Kind::global:
      return loop.global;
    case Kind::scalar:
      return loop.scalar;
    default:
      return loop.waits;
  }
}

int cycles(const Family& family, const Operation& operation) {
  if (operation.kind == Kind::wait) return 0;
  if (operation.mnemonic.ends_with("_f8f6f4")) return family.fp8_unit.cycles;
  if (operation.kind == Kind::matrix && family.unit.cycles > 0) return family.unit.cycles;
  // A wave64 passes through a SIMD of 16 lanes, and a wave32 through one of 32.
  return family.hardware.lanes == 64 ? 4 : 1;
}

MainLoop measure(const Family& family, Body body) {
  MainLoop loop;
  for (const Instruction& instruction : body) {
    for (const Operation& operation : instruction.operations) {
      ++counter(loop, operation.kind);
      loop.multiplies += operation.multiplies();
      const double taken =
          cycles(family, operation) / static_cast<double>(instruction.operations.size());
      loop.issue_cycles += taken;
      if (operation.kind == Kind::matrix || operation.kind == Kind::dot) {
        loop.matrix_cycles += taken;
      }
    }
  }
  count_weight_loads(body, loop);
  return loop;
}

}  // namespace

std::optional<MainLoop> find_main_loop(const Target& target, std::string_view listing) {
  const std::vector<Instruction> instructions = parse_listing(listing);
  std::optional<MainLoop> best;
  for (auto last = instructions.begin(); last != instructions.end(); ++last) {
    const std::optional<std::int64_t> start = last->branch_target;
    if (!start || *start > last->address) continue;
    const auto first = std::ranges::lower_bound(instructions, *start, {}, &Instruction::address);
    if (first->address != *start) throw std::runtime_error("a branch leads to no instruction");

    // An epilogue's loop may load scales and multiply too, but it also stores.
    const Body body(first, last + 1);
    if (!is_cycle(body) || std::ranges::any_of(body, stores_results)) continue;
    const MainLoop loop = measure(*target.family, body);
    if (loop.weight_loads > 0 && (!best || loop.multiplies > best->multiplies)) best = loop;
  }
  return best;
}

}  // namespace fpx::isa
