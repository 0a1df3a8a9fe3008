// Puts a matrix's columns in the order that a permuted weight stores its own in, or back.
//
// A thread takes one column of a few rows. The sizes are run-time arguments.
#pragma once

#include "codegen/device/common/items.h"
#include "codegen/device/common/layout.h"
#include "codegen/device/common/permutation.h"

namespace fpx {

template <class Spec>
FPX_INLINE void permute(const PermuteArguments& args) {
  using Value = typename Spec::Value;
  // The linear that follows can then prefetch its weights, while this kernel still waits.
  pdl_trigger();
  constexpr int kLineItems = kTileK / 4;
  const i64 own = i64{Spec::kThreads} * block_x() + thread_index();
  if (own % kLineItems == 0 && own < args.size_k) {
    prefetch_to_l2(reinterpret_cast<const u8*>(args.order + own), 4 * kLineItems);
  }
  pdl_wait();
  for_each_item<Spec>(0, args.items(), [&](i64 item) {
    const i64 first = item < args.size_k ? 0 : item / args.size_k;
    const auto [from, to] = args.columns(static_cast<u32>(item - first * args.size_k));
    const Value* const in = static_cast<const Value*>(args.in) + from;
    Value values[kPermutedRows];
    FPX_UNROLL
    for (int i = 0; i < kPermutedRows; ++i) {
      values[i] = in[smaller(first * kPermutedRows + i, args.size_m - 1) * args.in_stride];
    }
    FPX_UNROLL
    for (int i = 0; i < kPermutedRows; ++i) {
      const i64 row = first * kPermutedRows + i;
      if (row < args.size_m) static_cast<Value*>(args.out)[row * args.size_k + to] = values[i];
    }
  });
}

}  // namespace fpx
