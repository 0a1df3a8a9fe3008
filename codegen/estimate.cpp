#include "codegen/estimate.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "codegen/kernel_source.h"

namespace fpx {
namespace {

// That a lane needs for the codes of one tile.
int code_registers(const Problem& problem, const MatrixUnit& unit) {
  const unsigned bits = problem.format->layout.element.bits();
  // Each plane's loads hold two rows, and the bits of other tiles.
  if (problem.storage.packing == Packing::torchao_fpx) {
    return 8 * std::popcount(bits) * unit.lane_quarters;
  }
  // Narrower codes take as many once they are unpacked.
  return static_cast<int>(std::max(bits, 6U)) * unit.lane_rows * unit.lane_quarters;
}

// The same for its block scales and zeros.
int param_registers(const Problem& problem, const MatrixUnit& unit) {
  const Layout layout = problem.layout();
  if (!problem.storage.is_foreign()) {
    return static_cast<int>(ceil_div(
        i64{unit.lane_rows} * (layout.tile_bytes() - layout.scales_offset(0)), i64{4} * kTileN));
  }
  const int numbers = layout.scales_weights() ? 2 * unit.lane_quarters : layout.groups();
  return unit.lane_rows * numbers *
         (problem.storage.block_scales.exists() + problem.storage.zeros.exists());
}

int estimate_registers(const Problem& problem, const SmallMConfig& config, const Target& target) {
  if (const int limit = register_limit(problem, config, target); limit != 0) return limit;
  const MatrixUnit& unit = unit_for(target, config.block_m);
  const int lanes = target.family->hardware.lanes;
  const int operands = info(problem.epilogue).operands;
  const int weights = code_registers(problem, unit) * 4 / 3 + param_registers(problem, unit);
  // With no 16-byte loads, an activation arrives in a register of its own.
  const int activations = (problem.size_k % 8 == 0 ? 96 : 160) * config.block_m;
  const int acc = config.n_tiles * kTileN *
                  (operands * config.block_m +
                   (accumulator_sets(problem) - operands) * std::max(config.block_m, 8));
  return 40 + weights * config.n_tiles * operands * config.stages + (activations + acc) / lanes;
}

// Of the blocks that a compute unit holds at one time. It is 0 for a config that would spill.
int resident_small_m_blocks(const Problem& problem, const SmallMConfig& config,
                            const Target& target) {
  constexpr int kLaneRegisters = 255;
  constexpr int kSimds = 4;  // of a compute unit, each with its own registers
  const Hardware& hardware = target.family->hardware;
  const int registers = estimate_registers(problem, config, target);
  const int shared = shared_bytes(problem, config, unit_for(target, config.block_m)) +
                     pair_table_bytes(problem, target);
  // Spills are ruled out with room to spare where no timing would show them.
  const int reserve = target.family->was_timed ? 0 : 24;
  if (registers + reserve > kLaneRegisters || shared > hardware.shared_bytes) return 0;
  const int waves = kSimds * (hardware.registers / kSimds / (registers * hardware.lanes));
  return std::min(waves / config.waves, hardware.unit_shared_bytes / shared);
}

double weight_megabytes(const Problem& problem) {
  const i64 tiles =
      n_blocks(problem, 1) * info(problem.epilogue).operands * ceil_div(problem.size_k, kTileK);
  return static_cast<double>(tiles) * problem.layout().tile_bytes() / 1e6;
}

// Two costs overlap well only where one is much the larger.
double overlapped(double a, double b) { return std::sqrt(std::hypot(a * a, b * b)); }

// Of one tile of K, on a compute unit that holds `blocks` blocks.
double warpgroup_step(const Problem& problem, const WarpgroupConfig& config,
                      const WarpgroupResources& has, double blocks, double tiles, double rounds) {
  constexpr double kDecode = 0.058;  // a warpgroup's tile
  constexpr double kScale = 0.016;
  constexpr double kSmallGroups = 0.096;  // with two levels or offsets, on the accumulators
  constexpr double kLookUp = 0.025;
  constexpr double kMultiply = 1.17e-3;  // that tile, for each byte of one k
  constexpr double kWait = 0.078;        // for its wgmmas, which other warpgroups hide
  constexpr double kLongerWait = 0.14;   // with lookups or many scales between them
  constexpr double kCopy = 0.92e-5;      // a byte
  constexpr double kLoadLatency = 1.03;
  constexpr double kLongRun = 8;  // rounds

  const Layout layout = problem.layout();
  const double bytes = config.block_m * problem.input_bytes();
  const bool has_many_params = layout.has_two_levels() || layout.zero_kind == ZeroKind::offset;
  const double decode = tiles * (kDecode + kScale * (layout.has_groups() + has.rounds_weights) +
                                 kSmallGroups * (has_many_params && !has.rounds_weights) +
                                 kLookUp * layout.element.is_table());
  const double multiply = tiles * bytes * kMultiply;
  const bool is_slow =
      layout.element.is_table() || (has_many_params && !has.rounds_weights && blocks == 1);
  const bool waits_longer = is_slow && config.block_m <= kMaxExactM;
  const double wait =
      (waits_longer ? kLongerWait : kWait) * config.n_tiles * info(problem.epilogue).operands;
  const double copied = blocks * bytes * kTileK + kWarpgroupWaves * tiles * layout.tile_bytes();
  // In a long run, copies slow the products well before they are the limit.
  const bool runs_long = rounds >= kLongRun && config.block_m > 64 && problem.input_bytes() == 2;
  const double contended = runs_long ? 0.58 * multiply + 0.7 * kCopy * copied : 0;
  return std::max({multiply + 0.25 * decode, decode + wait + 0.65 * multiply, kCopy * copied,
                   contended, kLoadLatency * problem.input_bytes() / has.stages});
}

}  // namespace

int accumulator_sets(const Problem& problem) {
  const Layout layout = problem.layout();
  return info(problem.epilogue).operands *
         (1 + layout.scales_accumulators() + (layout.zero_kind == ZeroKind::offset));
}

bool runs_at_once(const Problem& problem, const SmallMConfig& config, const Target& target) {
  return n_blocks(problem, config.n_tiles) <= i64{target.family->hardware.compute_units} *
                                                  resident_small_m_blocks(problem, config, target);
}

double estimate_microseconds(const Problem& problem, const SmallMConfig& config,
                             const Target& target) {
  constexpr double kLaunch = 1.6;
  constexpr double kMegabyte = 0.333;
  constexpr double kLoadLatency = 0.45;
  constexpr double kLastRound = 0.83;  // of several, which leaves compute units idle

  const int resident = resident_small_m_blocks(problem, config, target);
  if (resident == 0) return kNever;
  const auto blocks = static_cast<double>(
      ceil_div(n_blocks(problem, config.n_tiles), target.family->hardware.compute_units));
  const auto iterations =
      static_cast<double>(ceil_div(ceil_div(problem.size_k, kTileK), config.waves));
  const double tiles = config.n_tiles * info(problem.epilogue).operands;
  const double m_tiles = config.block_m / 16.0;

  // What a wave's iteration takes of its compute unit's time, and how long the wave itself needs.
  const double share = tiles * (0.027 + 0.012 * m_tiles) + 0.039 * m_tiles;
  const bool has_groups = problem.layout().has_groups();
  // With groups, timings fit better if an iteration of 8 tokens waits as long as one of 16.
  const bool waits_longer = has_groups && config.block_m == 8 && target.family->was_timed;
  const double latency = kLoadLatency / config.stages + tiles * (has_groups ? 0.218 : 0.17) +
                         0.12 * (waits_longer ? 1 : m_tiles);
  // After two rounds, blocks come and go one by one.
  const double rounds = blocks > 2 * resident ? blocks / resident : std::ceil(blocks / resident);
  const double busy =
      overlapped(blocks * iterations * config.waves * share, rounds * iterations * latency);
  const double tail = rounds > 1 && target.family->was_timed ? kLastRound : 0;
  return kLaunch + overlapped(busy, kMegabyte * weight_megabytes(problem)) + tail;
}

double estimate_microseconds(const Problem& problem, const WarpgroupConfig& config,
                             const Target& target, i64 size_m) {
  constexpr double kLaunch = 1.64;
  constexpr double kLaunchAlone = 2.32;  // with no room for the next kernel to start beside it
  constexpr double kMegabyte = 0.37;
  constexpr double kStore = 4e-3;  // a token of a warpgroup's tile
  constexpr double kAddSplits = 0.88;
  constexpr double kSend = 2.2e-3;    // a token of a warpgroup's tile, to another split
  constexpr double kSharing = 1.08;   // two blocks on a compute unit, against one of twice the size
  constexpr double kCrowding = 1.04;  // four tiles or more on a compute unit, with short products
  constexpr double kDrifting = 1.016;  // two blocks on a compute unit, over several rounds

  // A cluster cannot span two groups of compute units, which leaves some idle.
  int units = target.family->hardware.compute_units;
  if (config.split_k > 2) units = config.split_k > 4 ? 96 : 112;
  const WarpgroupResources has = resources(config, problem, target);
  const i64 work_tiles =
      n_blocks(problem, config.waves * config.n_tiles) * ceil_div(size_m, config.block_m);
  const i64 blocks = ceil_div(work_tiles * config.split_k, units);
  const i64 resident = std::min<i64>(blocks, has.resident_blocks);
  const auto rounds = static_cast<double>(ceil_div(blocks, resident));
  if (config.split_k > 1 && rounds > 1) return kNever;

  const auto together = static_cast<double>(resident);
  const double tiles =
      together * config.waves / kWarpgroupWaves * config.n_tiles * info(problem.epilogue).operands;
  const auto steps =
      static_cast<double>(ceil_div(ceil_div(problem.size_k, kTileK), config.split_k));
  const double work_tile = steps * warpgroup_step(problem, config, has, together, tiles, rounds) *
                               (resident > 1 ? kSharing : 1) +
                           kStore * tiles * config.block_m;
  const double busy =
      rounds * work_tile + (config.split_k > 1 ? kAddSplits + kSend * tiles * config.block_m : 0);
  const double time = (has.resident_blocks > 1 ? kLaunch : kLaunchAlone) +
                      overlapped(busy, kMegabyte * weight_megabytes(problem));
  return time * (tiles >= 4 && config.block_m == 16 ? kCrowding : 1) *
         (resident > 1 && rounds > 1 ? kDrifting : 1);
}

double estimate_work(const Problem& problem, const TiledConfig& config, const Target& target,
                     i64 size_m) {
  constexpr double kDecodingTokens = 24;  // that take as long to multiply as a weight to decode
  constexpr double kStagingRows = 8;      // and as an activation to stage
  constexpr double kHiddenWaves = 3;      // a compute unit with few more waits for their loads
  constexpr double kPartialSum = 2;       // to store one, and to add it
  constexpr double kSecondLaunch = 8e4;
  constexpr i64 kStartAndEnd = 4;  // of a block, in K tiles

  const int units = target.family->hardware.compute_units;
  const int tiles = config.waves * config.n_tiles;
  const i64 all = n_blocks(problem, tiles) * ceil_div(size_m, config.block_m);
  const i64 split = split_tiles(all, config.split_k, units);
  if (split == 0 && config.split_k > 1) return kNever;
  const auto whole_rounds = static_cast<double>(ceil_div(all - split, units));
  const auto split_rounds = static_cast<double>(ceil_div(split * config.split_k, units));
  const i64 k_tiles = ceil_div(problem.size_k, kTileK);
  const double steps =
      whole_rounds * static_cast<double>(k_tiles + kStartAndEnd) +
      split_rounds * static_cast<double>(ceil_div(k_tiles, config.split_k) + kStartAndEnd);
  const double rows = tiles * kTileN * info(problem.epilogue).operands;
  const double loop = std::hypot(1, kHiddenWaves / config.waves / (whole_rounds + split_rounds)) *
                      (rows + kStagingRows) * (config.block_m + kDecodingTokens) * steps;
  if (split == 0) return loop;
  return loop + kSecondLaunch +
         kPartialSum * rows * config.block_m * static_cast<double>(split * config.split_k) / units;
}

}  // namespace fpx
