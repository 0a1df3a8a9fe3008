// The PackedTile of our own layout. unpacked_tile.h describes the interface.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/weights/pair_decoder.h"
#include "codegen/device/weights/unpack.h"

namespace fpx {

// load_level for a whole wave, whose lanes hold the table. The compiler computes that before the
// main loop. On AMD, waiting there for a load would also wait for the weights that are on their
// way.
template <int kFirst = 0, int kCount = kLevels>
FPX_INLINE float shuffle_level(u32 index) {
  if constexpr (kCount == kLanes) {
    return shuffle(level_at(kFirst + thread_index() % kLanes), index % kLanes);
  } else {
    const float low = shuffle_level<kFirst, kCount / 2>(index);
    const float high = shuffle_level<kFirst + kCount / 2, kCount / 2>(index);
    return (index & kCount / 2) != 0 ? high : low;
  }
}

template <class Spec>
struct PackedTile {
  static constexpr int kRunK = 0;
  static constexpr bool kSharesBytes =
      !Spec::layout().element.is_float() && Spec::layout().element.bits() == 4;
  // Narrower codes are bound by instructions, so the shuffles would cost more than coalescing
  // saves.
  static constexpr bool kCoalescesLoads = Spec::layout().element.bits() > 4;

  struct Params : GroupParams<Spec, Mma::kLaneRows> {
    using Stored = GroupParams<Spec, Mma::kLaneRows>;
    static constexpr bool kIsNested = Spec::layout().is_nested();
    static constexpr int kNested = kIsNested ? Mma::kLaneRows * Stored::kGroups : 1;
    float nested_scales[kNested];

    // Once the tile has arrived. All lanes call it.
    FPX_INLINE void decode_nested() {
      if constexpr (kNested == kQuarters) {
        // With mma.sync, four adjacent lanes have the same four scales, so each decodes one.
        const u32 lane = thread_index() % kLanes;
        const u32 record = lane % 4 < 2 ? this->scales.words[0] : this->scales.words[1];
        const float own = this->nested(record, lane % 2, load_level(level_index(record, lane % 2)));
        FPX_UNROLL
        for (int i = 0; i < kNested; ++i) nested_scales[i] = shuffle(own, lane / 4 * 4 + i);
      } else if constexpr (kIsNested) {
        FPX_UNROLL
        for (int group = 0; group < kNested; ++group) {
          const u32 record = this->scales.words[0];
          nested_scales[group] =
              this->nested(record, group, shuffle_level(level_index(record, group)));
        }
      }
    }

    template <int kStep>
    FPX_INLINE float scale(int row) const {
      if constexpr (kIsNested) {
        return nested_scales[row * Stored::kGroups + kStep * Stored::kGroups / kSteps];
      } else {
        return Stored::template scale<kStep>(row);
      }
    }

    template <int kStep>
    FPX_INLINE int zero_point(int row) const {
      if constexpr (Spec::layout().zero_type() == ScaleType::int8) {
        return static_cast<signed char>(this->zeros.bits(row, kStep));
      } else if constexpr (Spec::layout().zero_type() == ScaleType::int4) {
        return static_cast<int>(this->zeros.bits(row, kStep) << 28) >> 28;
      } else {
        return static_cast<int>(this->template zero<kStep>(row));
      }
    }

    template <int kStep>
    FPX_INLINE u32 factor(int row, int) const {
      return PairDecoder<Spec>::template block_factor<kStep % 4>(this->scales.word(row, kStep));
    }
  };

  Chunks<Spec, Mma::kLaneRows> quarters[Mma::kLaneQuarters];
  Params params;

  FPX_INLINE static int weight_row(int row) { return row; }

  FPX_INLINE static float row_scale(const WeightData& weight, int row) {
    return static_cast<const float*>(weight.scales)[row];
  }

  FPX_INLINE static TileAddress address(const TileCoord& coord) {
    constexpr u32 kTileBytes = Spec::layout().tile_bytes();
    constexpr i64 kKTiles = ceil_div(Spec::kK, kTileK);
    return {coord.weight.codes + i64{coord.n_tile} * kKTiles * kTileBytes,
            coord.k_tile * kTileBytes};
  }

  FPX_INLINE static void prefetch(const TileCoord& coord) {
    prefetch_to_l2(address(coord).plus(0), Spec::layout().tile_bytes());
  }

  template <Reuse kReuse>
  FPX_INLINE void load(const TileCoord& coord, int lane) {
    const TileAddress tile = address(coord);
    const int source_lane = kCoalescesLoads ? Mma::coalesced_lane(lane) : lane;
    FPX_UNROLL
    for (int i = 0; i < Mma::kLaneQuarters; ++i) {
      quarters[i].template load<kReuse>(tile, Mma::first_quarter(source_lane),
                                        Mma::first_row(source_lane), i);
    }
    params.template load<kReuse>(tile, Mma::first_row(lane));
  }

  FPX_INLINE PackedTile shuffled() const {
    PackedTile own = *this;
    own.params.decode_nested();
    if constexpr (!kCoalescesLoads) return own;
    FPX_UNROLL
    for (int i = 0; i < Mma::kLaneQuarters * Mma::kLaneRows; ++i) {
      FPX_UNROLL
      for (u32& word : own.quarters[i / Mma::kLaneRows].words[i % Mma::kLaneRows])
        word = Mma::shuffle_back(word);
    }
    return own;
  }

  template <int kStep>
  FPX_INLINE u32 quad(int row, int quarter) const {
    return quarters[quarter].template quad<kStep>(row);
  }
};

}  // namespace fpx
