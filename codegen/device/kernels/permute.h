// Puts a matrix's columns in the order that a permuted weight stores its own in, or back.
//
// The sizes are run-time arguments.
#pragma once

#include "codegen/device/common/items.h"
#include "codegen/device/common/layout.h"
#include "codegen/device/common/permutation.h"

namespace fpx {

// A scattered read of global memory costs a cache line's lookup for each value. So a block passes
// its whole row through shared memory, a window at a time, and picks its span's values there.
template <class Spec>
FPX_INLINE void permute_span(const PermuteArguments& args, u32 row, u32 span) {
  using Value = typename Spec::Value;
  constexpr u32 kCount = 16 / sizeof(Value);
  using Vector = Items<Value, kCount>;
  constexpr u32 kWindow = kPermuteWindowBytes / sizeof(Value);
  constexpr u32 kVectors = kPermutedSpan / kCount / Spec::kThreads;
  constexpr u32 kLoads = kWindow / kCount / Spec::kThreads;
  const auto size_k = static_cast<u32>(args.size_k);
  const auto first_of = [&](u32 vector) FPX_LAMBDA {
    return span * kPermutedSpan + (vector * Spec::kThreads + thread_index()) * kCount;
  };

  u32 columns[kVectors * kCount];
  FPX_UNROLL
  for (u32 i = 0; i < kVectors * kCount; i += 4) {
    const u32 first = smaller(first_of(i / kCount) + i % kCount, size_k - 4);
    const auto stored = *reinterpret_cast<const Words<4>*>(args.order + first);
    FPX_UNROLL
    for (u32 j = 0; j < 4; ++j) columns[i + j] = args.column(first + j, stored.word[j]);
  }

  const Value* const in = static_cast<const Value*>(args.in) + row * args.in_stride;
  Vector picked[kVectors] = {};
  for (u32 start = 0; start < size_k; start += kWindow) {
    Words<4> loaded[kLoads];
    FPX_UNROLL
    for (u32 i = 0; i < kLoads; ++i) {
      const u32 first = start + (i * Spec::kThreads + thread_index()) * kCount;
      loaded[i] = *reinterpret_cast<const Words<4>*>(in + smaller(first, size_k - kCount));
    }
    sync_block();
    FPX_UNROLL
    for (u32 i = 0; i < kLoads; ++i) {
      reinterpret_cast<Words<4>*>(shared_memory())[i * Spec::kThreads + thread_index()] =
          keep_whole(loaded[i]);
    }
    sync_block();
    FPX_UNROLL
    for (u32 i = 0; i < kVectors * kCount; ++i) {
      const Value value = reinterpret_cast<const Value*>(shared_memory())[columns[i] % kWindow];
      if (columns[i] >= start) picked[i / kCount].of[i % kCount] = value;
    }
  }
  Value* const out = static_cast<Value*>(args.out) + row * args.size_k;
  FPX_UNROLL
  for (u32 i = 0; i < kVectors; ++i) {
    if (first_of(i) < size_k) *reinterpret_cast<Vector*>(out + first_of(i)) = picked[i];
  }
}

// A thread takes one column of a few rows.
template <class Spec>
FPX_INLINE void permute_column(const PermuteArguments& args, i64 item) {
  using Value = typename Spec::Value;
  const i64 first = item / args.size_k;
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
}

template <class Spec>
FPX_INLINE void permute(const PermuteArguments& args) {
  // The linear that follows can then prefetch its weights, while this kernel still waits.
  pdl_trigger();
  const i64 own = i64{Spec::kThreads} * block_x() + thread_index();
  if (own < ceil_div(args.size_k, kTileK)) {
    prefetch_to_l2(reinterpret_cast<const u8*>(args.order + own * kTileK), 4 * kTileK);
  }
  pdl_wait();
  if (!args.moves_vectors()) {
    for_each_item<Spec>(0, args.items(), [&](i64 item) { permute_column<Spec>(args, item); });
    return;
  }
  const auto spans = static_cast<u32>(args.spans());
  for (u32 block = block_x(); block < args.size_m * spans; block += block_count()) {
    permute_span<Spec>(args, block / spans, block % spans);
  }
}

}  // namespace fpx
