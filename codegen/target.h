// The GPU families, as data.
#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "codegen/input.h"

namespace fpx {

enum class Vendor : std::uint8_t { amd, nvidia };

// The shape of the tiled kernel's blocks.
struct TiledConfig {
  int block_m;      // tokens
  int n_tiles;      // tiles of 16 output rows, of each wave
  int waves;        // which split N
  int stage_steps;  // steps of 16 along K between two barriers
  // The buffers that asynchronous copies fill. With 0, activations pass through registers.
  int copy_stages = 0;
  bool ping_pong = false;  // whether the two halves of the waves take turns to multiply
  int split_k = 1;         // the blocks that share an output tile of the last round

  auto operator<=>(const TiledConfig&) const = default;
};

// Asynchronous copies from global to shared memory: CDNA's direct loads of 4 or 16 bytes a lane, or
// NVIDIA's, which can also fill with zeros and move the weights.
enum class Copies : std::uint8_t { none, direct_4, direct_16, cp_async };

// A way to multiply: a Mma, as device/arch/mma.h describes it.
struct MatrixUnit {
  std::string_view name;
  std::string_view header;  // in codegen/device
  int cycles;         // for which one instruction holds the unit; 0 for a lane's own arithmetic
  int lane_rows;      // of a tile, which a lane decodes
  int lane_quarters;  // of each of those
  int max_m;          // of a small-M block
  // The first is as large as the registers allow. Smaller ones fill the GPU with a smaller problem.
  std::span<const TiledConfig> tiled;
  Copies copies = Copies::none;
  int fewest_stage_steps = 2;  // a stage holds whole slices
};

// Of the family's largest member. A config must not depend on the card, or it could not be built
// without one. A compute unit is what a block runs on: on RDNA, a workgroup processor.
struct Hardware {
  int lanes;
  int compute_units;
  int registers;          // 32-bit, of a compute unit
  int unit_shared_bytes;  // of a compute unit
  int shared_bytes;       // the most that a block may use on any member
  int chiplets = 1;       // each has its own L2
};

// What limits occupancy on an AMD GPU, as LLVM's AMDGPU backend has it. All zero where unknown.
struct Capacity {
  int waves;             // of a SIMD
  int vector_registers;  // of a SIMD's lane
  int vector_granule;
  int scalar_registers;  // of a SIMD. Zero where each wave has its own
  int barriers;          // of a compute unit. A block of several waves takes one
  int lds_granule;
};

// NOLINTBEGIN(*-redundant-member-init): -Wextra wants a default for what a row may leave out
struct Family {
  std::string_view name;
  std::string_view processors;  // separated by spaces; # is a decimal digit and ? a hexadecimal one
  Vendor vendor = Vendor::amd;
  Hardware hardware;
  int cache_mib = 128;  // the largest last-level cache of any member
  Capacity capacity{};
  std::string_view large_processors{};  // those with half as many vector registers again
  MatrixUnit unit;
  MatrixUnit small_m_unit{};  // if there is one, it serves up to its own max_m
  MatrixUnit fp8_unit{};      // if there is one, it serves fp8 activations
  // The 8-bit activations that it multiplies faster than 16-bit ones, or with half the reads.
  InputType fp8 = InputType::same;
  bool has_int8 = false;
  std::string_view needs{};  // a toolkit newer than the oldest that works at all
  bool has_pdl = false;      // programmatic dependent launch
  bool was_timed = false;    // whether its default kernels were chosen on a real card
  bool has_warpgroups = false;
};
// NOLINTEND(*-redundant-member-init)

struct Target {
  std::string name;  // as its compiler spells it: gfx1100, gfx1250-strict, gfx90a:xnack-, sm_90
  const Family* family;
};

// Checks only the spelling. Whether the installed compiler knows the target is for it to say.
Target parse_target(std::string_view name);
bool is_supported_target(std::string_view name);

Capacity capacity_of(const Target& target);

const MatrixUnit& tiled_unit(const Target& target, InputType input);

// The same GPU with only the kernels that AMD shares: no wgmma, TMA, clusters, PDL or bulk
// prefetch.
Target without_hopper(const Target& target);

// The same GPU with the portable kernel, which uses no instruction of its own family.
Target portable_twin(const Target& target);

}  // namespace fpx
