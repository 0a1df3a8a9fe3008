#include "codegen/warpgroup.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "codegen/config.h"

namespace fpx {
namespace {

constexpr int kLanes = 32;
constexpr int kBoxBytes = 128;
constexpr int kReservedBytes = 1024;         // of each resident block, by the driver
constexpr int kRingExtraBytes = 1024 + 512;  // its alignment and its barriers

constexpr std::string_view kMultiply = R"spec(
  using Sum = {sum};
  template <bool kAdds>
  FPX_INLINE static void multiply(const u32 (&pairs)[2][2], i64 tokens, Sum (&sums)[{count}]) {{
    asm volatile("wgmma.mma_async.sync.aligned.m64n{tokens}{types} "
                 "{{{sums}}}, {{%{a0}, %{a1}, %{a2}, %{a3}}}, %{b}, %{adds}{modifiers};"
                 : {outputs}
                 : "r"(pairs[0][0]), "r"(pairs[1][0]), "r"(pairs[0][1]), "r"(pairs[1][1]),
                   "l"(tokens), "n"(int{{kAdds}}));
  }})spec";

int tiles_of(const WarpgroupConfig& config, const Problem& problem) {
  return config.row_tiles * info(problem.epilogue).operands;
}

// Whether scaling each group's sums takes no more instructions than scaling its weights.
bool can_sum_groups(const Layout& layout, int block_tokens) {
  return layout.shift != Shift::offset && block_tokens * std::max(layout.groups(), 2) <= 128;
}

bool sums_groups(const Layout& layout, const WarpgroupResources& has) {
  return layout.scales_sums() && !has.rounds_weights;
}

int resident_blocks(const WarpgroupConfig& config) {
  return config.waves == kWarpgroupWaves ? 2 : 1;
}

int split_bytes(const WarpgroupConfig& config, const Problem& problem) {
  if (config.splits == 1) return 0;
  const auto octets = static_cast<int>(ceil_div(config.tokens / 8, config.splits)) * config.splits;
  return octets * tiles_of(config, problem) * config.waves * kLanes * 16;
}

int needed_registers(const WarpgroupConfig& config, const Problem& problem,
                     const WarpgroupResources& has) {
  const Layout layout = problem.layout();
  const int packed = layout.tile_bytes() / (4 * kLanes) +
                     3 * (layout.tile_bytes() - layout.block_scale_offset(0)) / (4 * kLanes);
  const int pending =
      sums_groups(layout, has) ? std::min(layout.groups(), 2) * config.tokens / 2 + 2 : 0;
  const int sums = config.tokens / 2 + pending;
  return 34 + tiles_of(config, problem) * (sums + std::max(packed, 12) + 8 * has.chunk_slices);
}

// Decides how groups are scaled and how much is decoded at one time, within the registers.
void plan_decoding(WarpgroupResources& has, const WarpgroupConfig& config, const Problem& problem) {
  const Layout layout = problem.layout();
  const auto is_short = [&] { return needed_registers(config, problem, has) > has.registers; };
  has.chunk_slices = 2;
  has.rounds_weights = layout.scales_sums() && !can_sum_groups(layout, config.tokens);
  if (layout.scales_sums() && config.tokens > kMostExactTokens && is_short()) {
    has.rounds_weights = true;
  }
  // Short products leave too little time to hide the wait after each chunk. It is then half a tile.
  if (config.tokens <= 64) has.chunk_slices = 2 * problem.input_bytes();
  if (sums_groups(layout, has)) {
    has.chunk_slices = std::min(has.chunk_slices, layout.group_depth / kStepDepth);
  }
  while (has.chunk_slices > 1 && is_short()) has.chunk_slices /= 2;
}

}  // namespace

std::string_view warpgroup_obstacle(const Problem& problem, const Target& target) {
  if (!target.family->has_warpgroups) return "only Hopper has warpgroups";
  if (const std::string_view obstacle = fused_obstacle(problem); !obstacle.empty()) return obstacle;
  if (problem.storage.is_foreign()) return "the warpgroup kernel reads only our own layout";
  if (problem.input != InputType::same && problem.layout().has_groups()) {
    return "the warpgroup kernel has no 8-bit activations for a weight in groups";
  }
  if (!fits({16, 1, 2 * kWarpgroupWaves, 1}, problem, target)) {
    return "the warpgroup kernel has too few registers for this format's scales";
  }
  const auto is_ragged = [](const SegmentShape& shape) { return shape.rows % 8 != 0; };
  return problem.depth % 8 != 0 || std::ranges::any_of(problem.segments, is_ragged)
             ? "the warpgroup kernel needs 8 to divide N and K"
             : "";
}

WarpgroupResources resources(const WarpgroupConfig& config, const Problem& problem,
                             const Target& target) {
  // By the warpgroups that multiply. The sums are those that a block has when it starts.
  constexpr std::array kRegisters{216, 232, 160, 112};
  constexpr std::array kCopyRegisters{40, 40, 32, 32};
  const int index = config.waves / kWarpgroupWaves - 1;
  WarpgroupResources has{};
  has.resident_blocks = resident_blocks(config);
  has.registers = kRegisters.at(index);
  has.copy_registers = kCopyRegisters.at(index);
  const int block_bytes =
      (target.family->hardware.shared_bytes + kReservedBytes) / has.resident_blocks -
      kReservedBytes;

  // A pass holds its gates and residuals in registers. The padding spreads tokens over the banks.
  const int extras = problem.has_gate + problem.has_residual;
  has.token_bytes = kWarpgroupWaves * config.row_tiles * kTileRows * (extras > 0 ? 4 : 2) + 16;
  int most_tokens = block_bytes * 3 / 10 / (index + 1) / has.token_bytes;
  if (extras > 0) {
    const int spare_registers =
        has.registers - tiles_of(config, problem) * (config.tokens / 2 + 16) - 40;
    most_tokens = std::min(most_tokens, 4 * spare_registers / (extras * config.row_tiles));
  }
  const i64 own_octets = ceil_div(config.tokens / 8, config.splits);
  has.pass_tokens = static_cast<int>(
      8 * ceil_div(own_octets, ceil_div(own_octets, std::max(most_tokens / 8, 1))));
  const int staged_bytes = (index + 1) * has.pass_tokens * has.token_bytes;

  const int other_bytes =
      kRingExtraBytes + (config.splits == 1 ? staged_bytes : split_bytes(config, problem));
  const int boxes = problem.input_bytes();  // of a tile of K
  const auto weight_bytes = static_cast<int>(ceil_div(problem.layout().tile_bytes(), kBoxBytes)) *
                            kBoxBytes * config.waves * tiles_of(config, problem);
  const int box_bytes = config.tokens * kBoxBytes + weight_bytes / boxes;
  has.stages = std::min((block_bytes - other_bytes) / box_bytes, 16) / boxes * boxes;
  if (config.splits > 1 && has.stages * box_bytes < staged_bytes) has.stages = 0;
  has.shared_bytes = has.stages * box_bytes + other_bytes;
  plan_decoding(has, config, problem);
  // It pays only where each warpgroup has much to store, and 8-bit products are too short for it.
  if (index == 1 && tiles_of(config, problem) > 1 && problem.input == InputType::same) {
    has.lag_tiles = static_cast<int>(
        std::min<i64>(has.stages / boxes / 2, ceil_div(problem.depth, kTileDepth) - 1));
  }
  return has;
}

bool fits(const WarpgroupConfig& config, const Problem& problem, const Target& target) {
  const bool is_regular = config.tokens >= 16 && config.tokens <= 256 && config.tokens % 16 == 0 &&
                          config.row_tiles >= 1 && config.row_tiles <= 2 && config.waves >= 1 &&
                          config.waves <= 4 * kWarpgroupWaves &&
                          config.waves % kWarpgroupWaves == 0 && config.splits >= 1 &&
                          config.splits <= std::min<i64>(8, ceil_div(problem.depth, kTileDepth));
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
  return fmt::format("tokens={} row_tiles={} waves={} splits={}", config.tokens, config.row_tiles,
                     config.waves, config.splits);
}

std::string spell_wgmma(const Problem& problem, int tokens) {
  const bool is_integer = problem.input == InputType::int8;
  std::string_view types =
      problem.dtype == Dtype::float16 ? "k16.f32.f16.f16" : "k16.f32.bf16.bf16";
  std::string_view modifiers = ", 1, 1, 0";  // neither operand is negated or transposed
  if (problem.input != InputType::same) {
    types = is_integer ? "k32.s32.s8.s8" : "k32.f32.e4m3.e4m3";
    modifiers = is_integer ? "" : ", 1, 1";
  }
  const int count = tokens / 2;
  std::string sums;
  std::string outputs;
  for (int i = 0; i < count; ++i) {
    const bool starts_line = i % 6 == 0 && i > 0;
    sums += fmt::format("{}{}%{}", i > 0 ? ", " : "",
                        i % 12 == 0 && i > 0 ? "\"\n                 \"" : "", i);
    outputs += fmt::format("{}{}\"+{}\"(sums[{}])", i > 0 ? "," : "",
                           starts_line ? "\n                   " : "", is_integer ? 'r' : 'f', i);
  }
  using fmt::arg;
  return fmt::format(kMultiply, arg("sum", is_integer ? "int" : "float"), arg("count", count),
                     arg("tokens", tokens), arg("types", types), arg("sums", sums),
                     arg("a0", count), arg("a1", count + 1), arg("a2", count + 2),
                     arg("a3", count + 3), arg("b", count + 4), arg("adds", count + 5),
                     arg("modifiers", modifiers), arg("outputs", outputs));
}

}  // namespace fpx
