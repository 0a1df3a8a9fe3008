// The order of a permuted weight's columns. Shared by the host and the permute kernel.
#pragma once

#include "codegen/device/common/prelude.h"

namespace fpx {

constexpr int kPermuteThreads = 512;
constexpr int kPermutedRows = 8;     // of a thread that moves single values
constexpr int kPermutedSpan = 8192;  // the columns of a block that moves vectors
constexpr int kPermuteWindowBytes = 32 * 1024;

struct PermuteArguments {
  const void* in;  // [M, K]
  i64 in_stride;
  void* out;  // [M, K], dense
  // [K], padded to whole tiles. Stored column k is the weight's column order[k] ^ k, so that zero
  // bytes are a valid order.
  const u32* order;
  i64 size_m;
  i64 size_k;
  i64 restores;  // 0 to reach the stored order, and 1 to return from it

  struct Columns {
    u32 from, to;
  };

  // No order, however damaged, leads out of a row.
  FPX_INLINE u32 column(u32 stored, u32 entry) const {
    return smaller(entry ^ stored, static_cast<u32>(size_k - 1));
  }

  FPX_INLINE Columns columns(u32 stored) const {
    const u32 own = column(stored, order[stored]);
    return restores != 0 ? Columns{stored, own} : Columns{own, stored};
  }

  FPX_INLINE i64 spans() const { return ceil_div(size_k, kPermutedSpan); }

  // As with nearly every input of a linear. `out` and `order` are always aligned.
  FPX_INLINE bool moves_vectors() const {
    return restores == 0 && (size_k | in_stride) % 8 == 0 && reinterpret_cast<i64>(in) % 16 == 0 &&
           size_m * spans() < i64{1} << 31;
  }

  // One for each thread.
  FPX_INLINE i64 items() const {
    if (moves_vectors()) return size_m * spans() * kPermuteThreads;
    return ceil_div(size_m, kPermutedRows) * size_k;
  }
};

}  // namespace fpx
