// What the kernels of a mixture of experts take. Each token has some slots, and each such pair is
// routed to one expert or to none. A block multiplies one tile of an expert's pairs.
#pragma once

#include "codegen/device/common/arguments.h"

namespace fpx {

// Smaller blocks take one pair each, in the order of the index.
FPX_INLINE constexpr bool needs_sort(int block_m) { return block_m > 4; }

// `count` places of the sorted order. Pairs with no expert have tiles too, whose expert is E.
struct alignas(16) PairTile {
  int expert;
  int first;
  int count;  // 0 for a tile that is not used
};

// Where the tiles of an expert start, after that many pairs. Each expert may leave one tile unused,
// so its place follows from the sum of the earlier counts, and needs none of them.
FPX_INLINE constexpr i64 first_tile_of(i64 expert, i64 earlier_pairs, i64 block_m) {
  return static_cast<u32>(earlier_pairs) / static_cast<u32>(block_m) + expert;
}

FPX_INLINE constexpr int expert_or_none(i64 number, i64 experts) {
  return static_cast<int>(number >= 0 && number < experts ? number : experts);
}

struct Routing {
  const i64* index;  // each pair's expert. Any number outside 0 to E - 1 means none
  i64 pairs;
  i64 experts;
  i64 pairs_per_row;  // of x: a token's slots, or 1
  i64 block_m;
  // The sort writes these, if the blocks need one.
  int* order;  // the pairs, by expert
  PairTile* tiles;

  FPX_INLINE constexpr i64 tile_count() const {
    const bool is_sorted = needs_sort(static_cast<int>(block_m));
    return is_sorted ? first_tile_of(experts + 1, pairs, block_m) : pairs;
  }
};

// The segments are those of the first expert, and `out` has a row for each pair. A kernel reaches
// all of x by 32-bit offsets.
template <int kSegments>
struct ExpertsArguments {
  Routing routing;
  LinearArguments<kSegments> linear;
};

struct SumArguments {
  const void* products;  // [tokens, slots, N], dense and 16-byte aligned
  void* out;             // [tokens, N], the same
  const i64* index;      // [tokens, slots]
  const void* weights;   // the same, in float32 or in the dtype of the products
  i64 has_float32_weights;
  i64 tokens;
  i64 slots;
  i64 experts;
};

}  // namespace fpx
