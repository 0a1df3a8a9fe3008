// The PackedTile of another library's storage. unpacked_tile.h describes the interface.
#pragma once

#include "codegen/device/weights/foreign_codes.h"
#include "codegen/device/weights/pair_decoder.h"

namespace fpx {

template <class Spec>
struct ForeignParams {
  // An NVFP4 quarter has two blocks to itself. Other groups are the same for all quarters.
  static constexpr bool kByQuarter = Spec::layout().scales_weights();
  static constexpr int kCount = kByQuarter ? 2 * Mma::kLaneQuarters : Spec::layout().groups();
  static constexpr int kGroupSize = Spec::layout().group_size;

  u32 scales[Mma::kLaneRows][kCount];
  u32 zeros[Mma::kLaneRows][kCount];

  FPX_INLINE void load(const TileCoord& coord, int lane) {
    const int first_k = coord.k_tile * kTileK + (kByQuarter ? 32 * Mma::first_quarter(lane) : 0);
    FPX_UNROLL
    for (int row = 0; row < Mma::kLaneRows; ++row) {
      const int n = lane_row<Spec>(coord, lane, row);
      FPX_UNROLL
      for (int i = 0; i < kCount; ++i) {
        int k = first_k + i * kGroupSize;
        if (Spec::kK % kTileK != 0) k = smaller(k, Spec::kK - 1);
        if constexpr (Spec::storage().block_scales.exists()) {
          scales[row][i] = Spec::storage().load_block_scale(coord.weight, n, k);
        }
        if constexpr (Spec::storage().zeros.exists()) {
          zeros[row][i] = Spec::storage().load_zero(coord.weight, n, k);
        }
      }
    }
  }

  // These scales were never validated, so one may be NaN.
  template <int kStep>
  FPX_INLINE u32 factor(int row, int quarter) const {
    const u32 byte = scales[row][2 * quarter + kStep / 4];
    const u32 is_nan = ((byte & 0x7F) + 1) >> 7;  // a branch would make AMD's compiler spill
    return PairDecoder<Spec>::template block_factor<0>(byte) | (0 - is_nan);
  }

  template <int kStep>
  FPX_INLINE float scale(int row) const {
    if constexpr (!Spec::storage().block_scales.exists()) return 1;
    return value_of(Spec::storage().block_scales.type, scales[row][kStep * kStepK / kGroupSize]);
  }

  template <int kStep>
  FPX_INLINE float zero(int row) const {
    return value_of(Spec::storage().zeros.type, zeros[row][kStep * kStepK / kGroupSize]);
  }

  template <int kStep>
  FPX_INLINE int zero_point(int row) const {
    return static_cast<int>(zero<kStep>(row));
  }
};

template <class Spec>
struct PackedTile : ForeignCodes<Spec> {
  static constexpr bool kSharesBytes = false;

  ForeignParams<Spec> params;

  FPX_INLINE static float row_scale(const WeightData& weight, int row) {
    return Spec::storage().row_scale(weight, row);
  }

  template <Reuse>
  FPX_INLINE void load(const TileCoord& coord, int lane) {
    ForeignCodes<Spec>::load(coord, lane);
    if constexpr (Spec::layout().has_groups()) params.load(coord, lane);
  }

  FPX_INLINE const PackedTile& shuffled() const { return *this; }
};

}  // namespace fpx
