// A generated kernel: its text, and how to launch it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "codegen/problem.h"
#include "codegen/target.h"

namespace fpx {

using Properties = std::vector<std::pair<std::string, std::string>>;

struct Grid {
  i64 x;
  i64 y = 1;
};

// How many of the tiled kernel's output tiles are split: those of the last round, if that shortens
// it. A lone round is always split, since more blocks also hide more latency.
constexpr i64 split_tiles(i64 tiles, i64 split_k, i64 round_tiles) {
  const i64 last = tiles % round_tiles;
  const bool pays = last == tiles || ceil_div(last * split_k, round_tiles) < split_k;
  return split_k > 1 && pays ? last : 0;
}

// The launches of a fused kernel at one M. If blocks split K, a second one adds their sums.
struct Schedule {
  Grid grid;
  Grid reduction{0};
  i64 whole_tiles = 0;
  i64 scratch_bytes = 0;
};

struct LaunchConfig {
  int threads;
  int shared_bytes = 0;
  i64 blocks = 0;    // along x, for each block of tokens if it has them; 0 for a conversion
  i64 blocks_y = 1;  // along y
  int block_m = 0;
  i64 block_items = 0;  // of a conversion or an epilogue. 0 is one for each thread
  // The blocks that share an output tile through scratch memory, and their bytes for each token.
  int split_k = 1;
  i64 partial_bytes = 0;
  // If not 0, only the tiles of the last round are split, and a round has this many.
  int round_tiles = 0;
  bool uses_pdl = false;
  // If not 0, the kernel is persistent, with this many blocks on each compute unit.
  int resident_blocks = 0;
  // Whether the persistent grid is shrunk, so that all blocks get nearly as many work tiles.
  bool shrinks_grid = false;
  // If not 0, the kernel also takes a TMA descriptor of x, which has this K.
  i64 tensor_map_k = 0;
  int input_bytes = 0;

  // `size` is M, the rows to dequantize, or the items of a conversion, whose threads take several
  // if they must.
  Grid grid(i64 size) const {
    constexpr i64 kMaxConversionBlocks = i64{1} << 20;
    if (blocks == 0)
      return {
          smaller(ceil_div(size, block_items == 0 ? threads : block_items), kMaxConversionBlocks)};
    return {blocks * (block_m == 0 ? 1 : ceil_div(size, block_m)), blocks_y};
  }

  // `whole_tiles` overrides how many tiles are not split, so that a small check can reach each
  // kind.
  Schedule schedule(i64 size_m, std::optional<i64> whole_tiles = {}) const {
    const Grid all = grid(size_m);
    if (split_k == 1) return {all};
    if (round_tiles == 0) return {all, all, 0, size_m * partial_bytes};
    const i64 whole = whole_tiles.value_or(all.x - split_tiles(all.x, split_k, round_tiles));
    const i64 split = all.x - whole;
    return {{whole + split * split_k}, {split * split_k}, whole, split * block_m * partial_bytes};
  }

  // That one launch can take. HIP's grid has under 2^32 threads along x.
  i64 max_tokens() const {
    constexpr i64 kMaxTokens = i64{1} << 20;
    const i64 max_blocks = ((i64{1} << 32) - 1) / threads - i64{round_tiles} * split_k;
    return smaller(kMaxTokens, max_blocks / blocks * block_m);
  }

  // The size of the persistent grid.
  i64 blocks_for(i64 work_tiles, i64 compute_units) const {
    const i64 places = resident_blocks * compute_units;
    if (places == 0 || work_tiles <= places) return work_tiles;
    return shrinks_grid ? ceil_div(work_tiles, ceil_div(work_tiles, places)) : places;
  }
};

// What can be launched. We generate all but the vendor's GEMM and `expert_by_expert`, which is a
// loop of linears on the host.
enum class Kind : std::uint8_t {
  small_m,
  tiled,
  warpgroup,
  vendor_gemm,
  scalar,
  expert_by_expert,
  sort_pairs,
  sum_slots,
  epilogue,
  round_tokens,
  dequantize,
  gather,
  requantize,
  encode,
  decode,
  pack,
  permute
};

std::string_view name_of(Kind kind);

struct KernelSource {
  Kind kind;
  Problem problem;   // a conversion has only a format and a dtype
  std::string name;  // of its entry point
  Target target;
  std::string text;  // complete: it includes nothing
  Properties properties;
  LaunchConfig launch;
  bool rounds_weights = false;  // to the dtype, once scaled, as the dequantize kernel does
};

}  // namespace fpx
