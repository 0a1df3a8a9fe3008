// Adds low-rank terms with wgmma. Their first slices are copied while the main loop runs, into the
// shared memory that the warpgroup's epilogue will use afterwards.
//
// A slice is 16 of the rank, as two halves. A half has 16 bytes of each token, and then of each
// row.
#pragma once

#include "codegen/device/arch/nvidia/hopper.h"

namespace fpx {

template <class Spec, class Block>
struct StagedLowRank {
  using Value = typename Spec::Value;
  static constexpr int kTileRows = kWarpgroupThreads / 2;  // of a wgmma
  static constexpr int kHalfBytes = 16 * (Spec::kBlockM + Spec::kNTiles * kTileRows);
  static constexpr int kHeldSlices = Spec::kAreaBytes / (2 * kHalfBytes);

  const Block& block;
  u32 area;

  // The second operand's slices follow the first's.
  FPX_INLINE int slices_before(int operand) const {
    int count = 0;
    FPX_UNROLL
    for (int i = 0; i < operand; ++i) count += int(block.segment[i].low_rank.rank) / kRankStep;
    return count;
  }

  FPX_INLINE void copy_slice(const LowRankTerm& term, int slice, u32 to) const {
    const int half = thread_index() % 2;
    const int own = thread_index() % kWarpgroupThreads / 2;
    const auto copy = [&](int place, const void* matrix, i64 row_start, bool exists) {
      const Value* const from =
          static_cast<const Value*>(matrix) + row_start + slice * kRankStep + half * kVectorK;
      cp_async<0, 0>(to + half * kHalfBytes + 16 * place, reinterpret_cast<const u8*>(from),
                     exists);
    };
    FPX_UNROLL
    for (int first = 0; first < Spec::kBlockM; first += kTileRows) {
      const i64 token = block.first_token + smaller(first + own, block.last_token);
      copy(first + own, term.low, token * term.low_stride, first + own < Spec::kBlockM);
    }
    // The instruction's rows g and g + 8 stand for a tile's rows 2g and 2g + 1.
    const int wave = thread_index() / kLanes;
    const int row = block.first_row + wave * Spec::kNTiles * kTileN + own % 8 * 2 + own / 8 % 2;
    FPX_UNROLL
    for (int tile = 0; tile < Spec::kNTiles; ++tile) {
      copy(Spec::kBlockM + tile * kTileRows + own, term.up,
           smaller(row + tile * kTileN, block.size_n - 1) * term.rank, true);
    }
  }

  FPX_INLINE void start_copies(int first = 0) const {
    sync_warpgroup();  // after the area's last readers
    FPX_UNROLL
    for (int operand = 0; operand < Block::kOperands; ++operand) {
      const int start = slices_before(operand);
      const int end = smaller(slices_before(operand + 1), first + kHeldSlices);
      _Pragma("unroll 1") for (int slice = larger(start, first); slice < end; ++slice) {
        copy_slice(block.segment[operand].low_rank, slice - start,
                   area + (slice - first) * 2 * kHalfBytes);
      }
    }
  }

  template <int kTiles, int kCount>
  FPX_INLINE void add(float (&acc)[kTiles][kCount]) const {
    FPX_UNROLL
    for (int operand = 0; operand < Block::kOperands; ++operand) {
      const int end = slices_before(operand + 1);
      _Pragma("unroll 1") for (int slice = slices_before(operand); slice < end; ++slice) {
        if (slice % kHeldSlices == 0) {
          if (slice > 0) start_copies(slice);
          cp_async_wait_all();
          fence_async_proxy();
          sync_warpgroup();
        }
        const u32 low = area + slice % kHeldSlices * 2 * kHalfBytes;
        fence_operands(acc);
        wgmma_fence();
        FPX_UNROLL
        for (int tile = 0; tile < Spec::kNTiles; ++tile) {
          const u32 up = low + 16 * (Spec::kBlockM + tile * kTileRows);
          Spec::multiply_staged(plain_descriptor(up, kHalfBytes), plain_descriptor(low, kHalfBytes),
                                acc[operand * Spec::kNTiles + tile]);
        }
        wgmma_commit();
        wgmma_wait<0>();
        fence_operands(acc);
      }
    }
  }
};

}  // namespace fpx
