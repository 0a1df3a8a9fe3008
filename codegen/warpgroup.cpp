#include "codegen/warpgroup.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "codegen/config.h"

namespace fpx {
namespace {

constexpr int kLanes = 32;
constexpr int kBoxBytes = 128;
constexpr int kReservedBytes = 1024;             // of each resident block, by the driver
constexpr int kPipelineExtraBytes = 1024 + 512;  // its alignment and its barriers

constexpr std::string_view kMultiply = R"spec(
  using Sum = {sum};
  template <bool kAdds>
  FPX_INLINE static void multiply(const u32 (&pairs)[2][2], i64 x, Sum (&acc)[{count}]) {{
    asm volatile("wgmma.mma_async.sync.aligned.m64n{block_m}{types} "
                 "{{{acc}}}, {{%{a0}, %{a1}, %{a2}, %{a3}}}, %{b}, %{adds}{modifiers};"
                 : {outputs}
                 : "r"(pairs[0][0]), "r"(pairs[1][0]), "r"(pairs[0][1]), "r"(pairs[1][1]),
                   "l"(x), "n"(int{{kAdds}}));
  }})spec";

// Of a low-rank term, with both operands in shared memory.
constexpr std::string_view kMultiplyStaged = R"spec(
  FPX_INLINE static void multiply_staged(i64 up, i64 low, float (&acc)[{count}]) {{
    asm volatile("wgmma.mma_async.sync.aligned.m64n{block_m}{types} "
                 "{{{acc}}}, %{a}, %{b}, 1, 1, 1, 0, 0;"
                 : {outputs}
                 : "l"(up), "l"(low));
  }})spec";

// An accumulator's operands in the instruction, and their constraints.
std::pair<std::string, std::string> spell_accumulator(int count, char constraint) {
  std::string acc;
  std::string outputs;
  for (int i = 0; i < count; ++i) {
    const bool starts_line = i % 6 == 0 && i > 0;
    acc += fmt::format("{}{}%{}", i > 0 ? ", " : "",
                       i % 12 == 0 && i > 0 ? "\"\n                 \"" : "", i);
    outputs += fmt::format("{}{}\"+{}\"(acc[{}])", i > 0 ? "," : "",
                           starts_line ? "\n                   " : "", constraint, i);
  }
  return {acc, outputs};
}

int tiles_of(const WarpgroupConfig& config, const Problem& problem) {
  return config.n_tiles * info(problem.epilogue).operands;
}

// Whether scaling each group's accumulator takes no more instructions than scaling its weights.
// An offset costs a wgmma more, so it is taken only where the weights must stay exact.
bool can_accumulate_groups(const Layout& layout, int block_m) {
  return block_m * std::max(layout.groups(), 2) <= 128 &&
         (layout.zero_kind != ZeroKind::offset || block_m <= kMaxExactM);
}

bool accumulates_groups(const Layout& layout, const WarpgroupResources& has) {
  return layout.scales_accumulators() && !has.rounds_weights;
}

int resident_blocks(const WarpgroupConfig& config) {
  return config.waves == kWarpgroupWaves ? 2 : 1;
}

int split_bytes(const WarpgroupConfig& config, const Problem& problem) {
  if (config.split_k == 1) return 0;
  const auto octets =
      static_cast<int>(ceil_div(config.block_m / 8, config.split_k)) * config.split_k;
  return octets * tiles_of(config, problem) * config.waves * kLanes * 16;
}

int needed_registers(const WarpgroupConfig& config, const Problem& problem,
                     const WarpgroupResources& has) {
  const Layout layout = problem.layout();
  const int packed = layout.tile_bytes() / (4 * kLanes) +
                     3 * (layout.tile_bytes() - layout.scales_offset(0)) / (4 * kLanes);
  const int pending =
      accumulates_groups(layout, has) ? std::min(layout.groups(), 2) * config.block_m / 2 + 2 : 0;
  const int acc = config.block_m / 2 + pending;
  // An offset needs the sums of the activations, a weight of ones, and its own value.
  const int for_offsets = layout.zero_kind == ZeroKind::offset && pending > 0 ? pending + 6 : 0;
  return 34 + for_offsets +
         tiles_of(config, problem) * (acc + std::max(packed, 12) + 8 * has.batch_slices);
}

// Decides how groups are scaled and how much is decoded at one time, within the registers.
void plan_decoding(WarpgroupResources& has, const WarpgroupConfig& config, const Problem& problem) {
  const Layout layout = problem.layout();
  const auto is_short = [&] { return needed_registers(config, problem, has) > has.registers; };
  has.batch_slices = 2;
  has.rounds_weights =
      layout.scales_accumulators() && !can_accumulate_groups(layout, config.block_m);
  if (layout.scales_accumulators() && config.block_m > kMaxExactM && is_short()) {
    has.rounds_weights = true;
  }
  // Short wgmmas cannot hide the wait after each batch, so a batch is then half a tile.
  if (config.block_m <= 64) has.batch_slices = 2 * problem.input_bytes();
  if (accumulates_groups(layout, has)) {
    has.batch_slices = std::min(has.batch_slices, layout.group_size / kStepK);
  }
  while (has.batch_slices > 1 && is_short()) has.batch_slices /= 2;
}

}  // namespace

std::string_view warpgroup_obstacle(const Problem& problem, const Target& target) {
  if (!target.family->has_warpgroups) return "only Hopper has warpgroups";
  if (const std::string_view obstacle = fused_obstacle(problem); !obstacle.empty()) return obstacle;
  if (problem.storage.is_foreign()) return "the warpgroup kernel reads only our own layout";
  if (problem.norm) return "the warpgroup kernel has no norm";
  if (!fits({16, 1, 2 * kWarpgroupWaves, 1}, problem, target)) {
    return "the warpgroup kernel has too few registers for this format's scales";
  }
  const auto is_ragged = [](const SegmentShape& shape) { return shape.size_n % 8 != 0; };
  return problem.size_k % 8 != 0 || std::ranges::any_of(problem.segments, is_ragged)
             ? "the warpgroup kernel needs 8 to divide N and K"
             : "";
}

WarpgroupResources resources(const WarpgroupConfig& config, const Problem& problem,
                             const Target& target) {
  // Indexed by the number of consumer warpgroups. They add up to what a block has at its launch.
  constexpr std::array kRegisters{216, 232, 160, 112};
  constexpr std::array kProducerRegisters{40, 40, 32, 32};
  const int index = config.waves / kWarpgroupWaves - 1;
  WarpgroupResources has{};
  has.resident_blocks = resident_blocks(config);
  has.registers = kRegisters.at(index);
  has.producer_registers = kProducerRegisters.at(index);
  const int block_bytes =
      (target.family->hardware.shared_bytes + kReservedBytes) / has.resident_blocks -
      kReservedBytes - pair_table_bytes(problem, target);

  // A pass holds its gates and residuals in registers. The padding spreads tokens over the banks.
  const int extras = problem.has_gate + problem.has_residual;
  has.token_bytes = kWarpgroupWaves * config.n_tiles * kTileN * (extras > 0 ? 4 : 2) + 16;
  int most_tokens = block_bytes * 3 / 10 / (index + 1) / has.token_bytes;
  if (extras > 0) {
    const int spare_registers =
        has.registers - tiles_of(config, problem) * (config.block_m / 2 + 16) - 40;
    most_tokens = std::min(most_tokens, 4 * spare_registers / (extras * config.n_tiles));
  }
  const i64 own_octets = ceil_div(config.block_m / 8, config.split_k);
  has.pass_m = static_cast<int>(
      8 * ceil_div(own_octets, ceil_div(own_octets, std::max(most_tokens / 8, 1))));
  has.area_bytes = has.pass_m * has.token_bytes;
  if (problem.has_low_rank && config.split_k == 1) {
    // A rank of 32 fits whole, so that its copies are hidden.
    const int rows = config.block_m + kWarpgroupWaves * config.n_tiles * kTileN;
    has.area_bytes = std::max(has.area_bytes, info(problem.epilogue).operands * rows * 64);
  }
  const int staged_bytes = (index + 1) * has.area_bytes;

  const int other_bytes =
      kPipelineExtraBytes + (config.split_k == 1 ? staged_bytes : split_bytes(config, problem));
  const int boxes = problem.input_bytes();  // of a tile of K
  const auto weight_bytes = static_cast<int>(ceil_div(problem.layout().tile_bytes(), kBoxBytes)) *
                            kBoxBytes * config.waves * tiles_of(config, problem);
  const int box_bytes = config.block_m * kBoxBytes + weight_bytes / boxes;
  has.stages = std::min((block_bytes - other_bytes) / box_bytes, 16) / boxes * boxes;
  if (config.split_k > 1 && has.stages * box_bytes < staged_bytes) has.stages = 0;
  has.shared_bytes = has.stages * box_bytes + other_bytes;
  plan_decoding(has, config, problem);
  // Ping-pong pays only where each warpgroup has much to store, and 8-bit wgmmas are too short for
  // it.
  if (index == 1 && tiles_of(config, problem) > 1 && problem.input == InputType::same) {
    has.ping_pong_tiles = static_cast<int>(
        std::min<i64>(has.stages / boxes / 2, ceil_div(problem.size_k, kTileK) - 1));
  }
  return has;
}

bool fits(const WarpgroupConfig& config, const Problem& problem, const Target& target) {
  const bool is_regular = config.block_m >= 16 && config.block_m <= 256 &&
                          config.block_m % 16 == 0 && config.n_tiles >= 1 && config.n_tiles <= 2 &&
                          config.waves >= 1 && config.waves <= 4 * kWarpgroupWaves &&
                          config.waves % kWarpgroupWaves == 0 && config.split_k >= 1 &&
                          config.split_k <= std::min<i64>(8, ceil_div(problem.size_k, kTileK));
  if (!is_regular) return false;
  const WarpgroupResources has = resources(config, problem, target);
  return has.stages >= 4 && needed_registers(config, problem, has) <= has.registers;
}

void validate(const WarpgroupConfig& config, const Problem& problem, const Target& target) {
  validate(problem);
  validate(problem.input, target);
  if (const std::string_view obstacle = warpgroup_obstacle(problem, target); !obstacle.empty()) {
    throw std::invalid_argument(std::string(obstacle));
  }
  if (!fits(config, problem, target)) {
    throw std::invalid_argument(fmt::format("{} does not fit {}", describe(config), target.name));
  }
}

std::string describe(const WarpgroupConfig& config) {
  return fmt::format("block_m={} n_tiles={} waves={} split_k={}", config.block_m, config.n_tiles,
                     config.waves, config.split_k);
}

std::string spell_wgmma(const Problem& problem, int block_m) {
  const bool is_integer = problem.input == InputType::int8;
  const std::string_view wide_types =
      problem.dtype == Dtype::float16 ? "k16.f32.f16.f16" : "k16.f32.bf16.bf16";
  std::string_view types = wide_types;
  std::string_view modifiers = ", 1, 1, 0";  // neither operand is negated or transposed
  if (problem.input != InputType::same) {
    types = is_integer ? "k32.s32.s8.s8" : "k32.f32.e4m3.e4m3";
    modifiers = is_integer ? "" : ", 1, 1";
  }
  const int count = block_m / 2;
  const auto [acc, outputs] = spell_accumulator(count, is_integer ? 'r' : 'f');
  using fmt::arg;
  std::string members = fmt::format(
      kMultiply, arg("sum", is_integer ? "int" : "float"), arg("count", count),
      arg("block_m", block_m), arg("types", types), arg("acc", acc), arg("a0", count),
      arg("a1", count + 1), arg("a2", count + 2), arg("a3", count + 3), arg("b", count + 4),
      arg("adds", count + 5), arg("modifiers", modifiers), arg("outputs", outputs));
  if (!problem.has_low_rank) return members;
  return members + fmt::format(kMultiplyStaged, arg("count", count), arg("block_m", block_m),
                               arg("types", wide_types), arg("acc", acc), arg("a", count),
                               arg("b", count + 1),
                               arg("outputs", spell_accumulator(count, 'f').second));
}

}  // namespace fpx
