// Hopper's fused kernel for all but the fewest tokens.
//
// The last warpgroup only starts copies: of activations to a ring in shared memory, and of weights
// to L2. The others split the block's rows. Each decodes its weights in registers, as wgmma's
// operand A, while its previous products run. A block goes through many outputs, unless a cluster
// of blocks splits K for one.
#pragma once

#include "box_ring.h"
#include "scaled_pairs.h"
#include "warpgroup_output.h"

namespace fpx {

template <class Spec>
struct Warpgroup {
  using Value = typename Spec::Value;
  using Arguments = LinearArguments<Spec::kSegments>;
  static constexpr int kWaveRows = Spec::kRowTiles * kTileRows;
  using Block = OutputBlock<Spec, Spec::kWaves * kWaveRows>;
  using Output = WarpgroupOutput<Spec, Block>;
  using Pairs = typename UnpackedTile<Spec>::Pairs;

  static constexpr int kTiles = Output::kTiles;
  using Sums = typename Spec::Sum[kTiles][Spec::kTokens / 2];
  static constexpr int kTileBoxes = sizeof(typename Spec::Input);
  static constexpr int kBoxSlices = kBoxBytes / 32;
  static constexpr int kChunkSlices = Spec::kChunkSlices;
  static constexpr int kEarlyTiles = 2;  // more would compete with the previous kernel
  // A wider block has enough loads of its own in flight, and prefetches only delay its copies.
  static constexpr bool kPrefetches = Spec::kWaves * kTiles <= 8;
  static_assert(Spec::kThreads == Spec::kWaves * kLanes + kWarpgroupThreads);
  static_assert(Spec::kWaves * kTiles <= kLanes && Block::kDepthTiles >= Spec::kSplits);

  const Arguments& args;
  const int lane = thread_index() % kLanes;
  const int wave = __shfl_sync(~0U, thread_index() / kLanes, 0);
  const int rank = block_x() % Spec::kSplits;
  const int first_tile = rank * Block::kDepthTiles / Spec::kSplits;
  const int end_tile = (rank + 1) * Block::kDepthTiles / Spec::kSplits;
  const u32 token_blocks = (u32(args.tokens) + Spec::kTokens - 1) / Spec::kTokens;
  const u32 jobs = token_blocks * Spec::kRowBlocks;
  const u32 first_job = block_x() / Spec::kSplits;
  BoxRing<Spec> ring;

  FPX_INLINE explicit Warpgroup(const Arguments& arguments) : args(arguments) {}

  // Groups of blocks along N go through all tokens together, as in the other kernels.
  FPX_INLINE Block block_of(u32 job) const {
    const u32 first = job / (Spec::kGroup * token_blocks) * Spec::kGroup;
    const u32 width = smaller<u32>(Spec::kGroup, Spec::kRowBlocks - first);
    const u32 inside = job - first * token_blocks;
    return Block(args, first + inside % width, inside / width);
  }

  FPX_INLINE void prefetch_weights(const Block& block, int depth_tile) const {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      if (lane >= Spec::kWaves) break;
      PackedTile<Spec>::prefetch(block.tile_place(lane * kWaveRows, tile, depth_tile));
    }
  }

  FPX_INLINE void copy(const TensorMap& map) {
    const int early_end = smaller(first_tile + kEarlyTiles, end_tile);
    if (lane == 0) prefetch_map(map);
    _Pragma("unroll 1") for (int tile = first_tile; tile < early_end; ++tile) {
      prefetch_weights(block_of(first_job), tile);
    }
    wait_for_previous_kernel();
    _Pragma("unroll 1") for (u32 job = first_job; job < jobs; job += block_count()) {
      const Block block = block_of(job);
      _Pragma("unroll 1") for (int tile = first_tile; tile < end_tile; ++tile) {
        if (kPrefetches && (job != first_job || tile >= early_end)) prefetch_weights(block, tile);
        FPX_UNROLL
        for (int box = 0; box < kTileBoxes; ++box, ring.advance()) {
          ring.emptied(ring.slot).wait(ring.parity ^ 1);
          if (lane != 0) continue;
          ring.filled(ring.slot).arrive_and_expect(ring.kBytes);
          start_box_copy(ring.box(), map, (tile * kTileBoxes + box) * kBoxBytes, block.first_token,
                         ring.filled(ring.slot));
        }
        sync_wave();
      }
      if constexpr (Spec::kSplits > 1) break;
    }
  }

  FPX_INLINE void load_weights(PackedTile<Spec> (&weights)[kTiles], const Block& block,
                               int depth_tile) const {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      weights[tile].template load<Reuse::some>(block.tile_place(wave * kWaveRows, tile, depth_tile),
                                               lane);
    }
  }

  // Returns once the chunk before this one is done.
  template <int kFirstSlice>
  FPX_INLINE void multiply_chunk(const UnpackedTile<Spec> (&weights)[kTiles], const Output& output,
                                 Sums& sums) const {
    Pairs pairs[kChunkSlices][kTiles];
    static_for<kChunkSlices * kTiles>([&](auto index) {
      constexpr int kTile = decltype(index)::value % kTiles;
      constexpr int kSlice = kFirstSlice + decltype(index)::value / kTiles;
      Pairs& own = pairs[kSlice - kFirstSlice][kTile];
      weights[kTile].template decode<kSlice>(own);
      if constexpr (Spec::kRoundsWeights) {
        FPX_UNROLL
        for (int row = 0; row < 2; ++row) {
          scale_row<Spec, kSlice>(
              own[row], weights[kTile], row,
              output.terms[kTile % Spec::kRowTiles][row].scale[kTile / Spec::kRowTiles]);
        }
      }
      FPX_UNROLL
      for (int i = 0; i < 4; ++i) pin(own[i / 2][i % 2]);
    });
    if constexpr (kFirstSlice % kBoxSlices == 0) ring.filled(ring.slot).wait(ring.parity);
    const i64 operand = describe_operand(ring.box());
    begin_products();
    FPX_UNROLL
    for (int i = 0; i < kChunkSlices * kTiles; ++i) {
      Spec::multiply(pairs[i / kTiles][i % kTiles],
                     operand + (kFirstSlice % kBoxSlices + i / kTiles) * 2, sums[i % kTiles]);
    }
    commit_products();
    wait_for_products<1>();
  }

  FPX_INLINE void release_previous_box(bool exists) const {
    ring.emptied(ring.previous_slot()).arrive_if(exists && lane == 0);
  }

  FPX_INLINE static void pin_all(Sums& sums) {
    FPX_UNROLL
    for (int i = 0; i < kTiles * Spec::kTokens / 2; ++i) pin(sums[i % kTiles][i / kTiles]);
  }

  // `next` holds the first weights of this job, and then those of the next.
  FPX_INLINE void run_job(u32 job, PackedTile<Spec> (&next)[kTiles], int turn_tile) {
    const Block block = block_of(job);
    const Output output(block, wave, rank);
    Sums sums = {};
    pin_all(sums);
    _Pragma("unroll 1") for (int tile = first_tile; tile < end_tile; ++tile) {
      UnpackedTile<Spec> weights[kTiles];
      FPX_UNROLL
      for (int i = 0; i < kTiles; ++i) weights[i].unpack(next[i]);
      load_weights(next, block, smaller(tile + 1, end_tile - 1));
      if (Spec::kLagTiles > 0 && tile == turn_tile) give_turn();
      static_for<kTileBoxes * kBoxSlices / kChunkSlices>([&](auto chunk) {
        constexpr int kSlice = decltype(chunk)::value * kChunkSlices;
        multiply_chunk<kSlice>(weights, output, sums);
        if constexpr (kSlice % kBoxSlices == 0)
          release_previous_box(kSlice > 0 || tile > first_tile);
        if constexpr ((kSlice + kChunkSlices) % kBoxSlices == 0) ring.advance();
      });
    }
    if constexpr (Spec::kSplits == 1) {
      if (job + block_count() < jobs) load_weights(next, block_of(job + block_count()), first_tile);
    }
    wait_for_products<0>();
    pin_all(sums);
    release_previous_box(true);
    typename Output::Sums totals;
    FPX_UNROLL
    for (int i = 0; i < kTiles * Spec::kTokens / 2; ++i) {
      totals[i % kTiles][i / kTiles] = static_cast<float>(sums[i % kTiles][i / kTiles]);
    }
    if constexpr (Spec::kSplits > 1) output.add_splits(totals, ring.end());
    // A cluster is done with its rings by now.
    output.store(totals, Spec::kSplits > 1 ? ring.start : ring.end(), args.tokens);
  }

  FPX_INLINE void multiply() {
    wait_for_previous_kernel();
    let_next_kernel_start();
    PackedTile<Spec> next[kTiles];
    load_weights(next, block_of(first_job), first_tile);
    if constexpr (Spec::kSplits > 1) return run_job(first_job, next, -1);
    // The second warpgroup starts late, so that one multiplies while the other stores.
    const bool lags = Spec::kLagTiles > 0 && first_job + block_count() < jobs;
    if (lags && wave >= 4) wait_for_turn();
    _Pragma("unroll 1") for (u32 job = first_job; job < jobs; job += block_count()) {
      run_job(job, next, lags && wave < 4 && job == first_job ? Spec::kLagTiles : -1);
    }
  }

  FPX_INLINE void run(const TensorMap& map) {
    ring.start_barriers();
    sync_block();
    if constexpr (Spec::kSplits > 1) arrive_at_cluster();
    if (wave < Spec::kWaves) {
      take_registers<Spec::kRegisters>();
      multiply();
    } else {
      keep_registers<Spec::kCopyRegisters>();
      if (wave == Spec::kWaves) copy(map);
      if constexpr (Spec::kSplits > 1) {
        wait_for_cluster();
        arrive_at_cluster();
        wait_for_cluster();
      }
    }
  }
};

template <class Spec>
FPX_INLINE void warpgroup(const LinearArguments<Spec::kSegments>& args, const TensorMap& map) {
  Warpgroup<Spec>(args).run(map);
}

}  // namespace fpx
