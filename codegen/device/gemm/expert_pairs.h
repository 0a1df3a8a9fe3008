// The pairs that one block of a grouped kernel multiplies, and their expert's weight.
#pragma once

#include "codegen/device/common/layout.h"
#include "codegen/device/common/routing.h"

namespace fpx {

// Within a block, a pair is called a token, as in the main loops.
template <class Spec>
struct ExpertPairs {
  using Value = typename Spec::Value;
  static constexpr bool kIsSorted = needs_sort(Spec::kBlockM);
  static constexpr int kN = Spec::size_n(0);  // of the output

  const Routing& routing;
  PairTile tile;

  FPX_INLINE static ExpertPairs of_tile(const Routing& routing, int index) {
    const PairTile tile =
        kIsSorted ? routing.tiles[index]
                  : PairTile{expert_or_none(routing.index[index], routing.experts), index, 1};
    return {routing,
            {wave_uniform(tile.expert), wave_uniform(tile.first), wave_uniform(tile.count)}};
  }

  FPX_INLINE bool has_products() const { return tile.count > 0 && tile.expert < routing.experts; }

  FPX_INLINE int pair(int token) const {
    return kIsSorted ? routing.order[tile.first + token] : tile.first;
  }

  FPX_INLINE int x_row(int token) const { return u32(pair(token)) / u32(routing.pairs_per_row); }

  // The same segment of this expert.
  FPX_INLINE Segment moved(Segment segment) const {
    constexpr i64 kRows = Spec::kSegments * kN;
    constexpr i64 kBytes = tile_count(kRows, Spec::kK) * Spec::layout().tile_bytes();
    constexpr i64 kPaddedRows = ceil_div(kRows, kTileN) * kTileN;
    WeightData& weight = segment.weight;
    weight.codes += tile.expert * kBytes;
    weight.scales = static_cast<const float*>(weight.scales) + tile.expert * kPaddedRows;
    if constexpr (Spec::kBiasMask != 0) {
      segment.bias = static_cast<const Value*>(segment.bias) + tile.expert * kRows;
    }
    return segment;
  }

  // The outputs of pairs with no expert.
  template <int kBlockN>
  FPX_INLINE void write_zeros(void* out, int n_block) const {
    for (int i = thread_index(); i < tile.count * kBlockN; i += Spec::kThreads) {
      const int row = n_block * kBlockN + i % kBlockN;
      if (row < kN) static_cast<Value*>(out)[i64{pair(i / kBlockN)} * kN + row] = Value{};
    }
  }
};

}  // namespace fpx
