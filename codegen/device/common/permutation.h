// The order of a permuted weight's columns. Shared by the host and the permute kernel.
#pragma once

#include "codegen/device/common/prelude.h"

namespace fpx {

constexpr int kPermutedRows = 8;  // of one thread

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
  FPX_INLINE Columns columns(u32 stored) const {
    const u32 column = smaller(order[stored] ^ stored, static_cast<u32>(size_k - 1));
    return restores != 0 ? Columns{stored, column} : Columns{column, stored};
  }

  FPX_INLINE i64 items() const { return ceil_div(size_m, kPermutedRows) * size_k; }
};

}  // namespace fpx
