// Expands rows of another library's weight to a dense matrix, on any GPU.
//
// A block takes Spec::kBlockN rows by 128 k. Several threads read parts of the same bytes, and
// count on the cache for that.
#pragma once

#include "codegen/device/common/foreign_weight.h"

namespace fpx {

template <class Spec>
struct ForeignDequantize {
  using Value = typename Spec::Value;
  struct alignas(16) Values {
    Value of[kVectorK];
  };

  static constexpr int kVectors = kTileK / kVectorK;
  static constexpr int kPassRows = Spec::kThreads / kVectors;
  static constexpr int kPasses = Spec::kBlockN / kPassRows;
  static constexpr int kKTiles = ceil_div(Spec::kK, kTileK);

  FPX_INLINE static void store(const float (&weights)[kVectorK], Value* to, int k) {
    Values values;
    FPX_UNROLL
    for (int i = 0; i < kVectorK; ++i) values.of[i] = round_to<Value>(weights[i]);
    if constexpr (Spec::kK % kVectorK == 0) {
      *reinterpret_cast<Values*>(to) = values;
    } else {
      FPX_UNROLL
      for (int i = 0; i < kVectorK; ++i) {
        if (k + i < Spec::kK) to[i] = values.of[i];
      }
    }
  }

  FPX_INLINE static void run(const DequantizeArguments<1>& args) {
    const RowsToDequantize& rows = args.rows[0];
    const ForeignWeight weight{Spec::layout().element, Spec::storage(), Spec::kN, Spec::kK,
                               rows.weight};
    const u32 block = block_x();
    const u32 thread = thread_index();
    const int first_row = block / kKTiles * Spec::kBlockN + thread / kVectors;
    const int k = block % kKTiles * kTileK + thread % kVectors * kVectorK;
    pdl_wait();
    if (k >= Spec::kK) return;

    // All loads come before the first store, which might otherwise alias them.
    float weights[kPasses][kVectorK];
    FPX_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      weight.read(
          smaller(static_cast<int>(rows.first_row) + first_row + pass * kPassRows, Spec::kN - 1), k,
          [](u32 code) { return decode_code(Spec::layout().element, code); }, weights[pass]);
    }
    FPX_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const i64 row = first_row + pass * kPassRows;
      if (row >= rows.size_n) break;
      store(weights[pass], static_cast<Value*>(args.out) + (rows.place + row) * Spec::kK + k, k);
      if (k == 0) args.template copy_bias<Value>(rows, row);
    }
  }
};

template <class Spec>
FPX_INLINE void dequantize(const DequantizeArguments<1>& args) {
  ForeignDequantize<Spec>::run(args);
}

}  // namespace fpx
