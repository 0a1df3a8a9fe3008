// Hopper's kernel for all but the smallest M: warp-specialized and persistent, with TMA and wgmma.
//
// The last warpgroup is the producer, which copies activations and weights into a multistage
// pipeline in shared memory. The others are consumers, and split the block's rows. Each decodes its
// weights in registers, as wgmma's operand A, while its previous wgmmas run. A block loops over
// work tiles of the output, or with split-K a cluster of blocks shares one.
#pragma once

#include "codegen/device/kernels/hopper/group_buffers.h"
#include "codegen/device/kernels/hopper/pipeline.h"
#include "codegen/device/kernels/hopper/warpgroup_epilogue.h"

namespace fpx {

template <class Spec>
struct Warpgroup {
  using Value = typename Spec::Value;
  using Arguments = LinearArguments<Spec::kSegments>;
  static constexpr int kWaveN = Spec::kNTiles * kTileN;
  using Block = OutputBlock<Spec, Spec::kWaves * kWaveN>;
  using Output = WarpgroupEpilogue<Spec, Block>;
  using WeightFragment = typename UnpackedTile<Spec>::WeightFragment;

  static constexpr int kTiles = Output::kTiles;
  using Groups = GroupBuffers<Spec, kTiles>;
  using Accumulator = typename Groups::Accumulator;
  static constexpr bool kAccumulatesGroups =
      Spec::layout().scales_accumulators() && !Spec::kRoundsWeights;
  using SharedPipeline = Pipeline<Spec, Spec::kWaves * kTiles>;
  static constexpr int kTileBoxes = SharedPipeline::kTileBoxes;
  static constexpr int kBoxSlices = kBoxBytes / 32;
  static constexpr int kBatchSlices = Spec::kBatchSlices;
  // With no decoding, the next tile would be loaded into registers that a wgmma still reads.
  static constexpr bool kMayNeedNoDecoding =
      kIsByte<typename Spec::Input> && Spec::layout().element.bits() == 8;
  static constexpr int kEarlyTiles = 2;  // more would compete with the previous kernel
  static constexpr int kCopiedTiles = Spec::kWaves * kTiles * kLanes / kWarpgroupThreads;
  static_assert(Spec::kThreads == Spec::kWaves * kLanes + kWarpgroupThreads);
  static_assert(Block::kKTiles >= Spec::kSplitK);
  // With one batch a tile, the next would be decoded into registers that a wgmma still reads.
  static_assert(kBatchSlices < kTileBoxes * kBoxSlices);

  const Arguments& args;
  const int lane = thread_index() % kLanes;
  const int wave = __shfl_sync(~0U, thread_index() / kLanes, 0);
  const int rank = block_x() % Spec::kSplitK;
  const int first_tile = rank * Block::kKTiles / Spec::kSplitK;
  const int end_tile = (rank + 1) * Block::kKTiles / Spec::kSplitK;
  const u32 m_blocks = (u32(args.size_m) + Spec::kBlockM - 1) / Spec::kBlockM;
  const u32 work_tiles = m_blocks * Spec::kNBlocks;
  const u32 first_work_tile = block_x() / Spec::kSplitK;
  SharedPipeline pipeline;

  FPX_INLINE explicit Warpgroup(const Arguments& arguments) : args(arguments) {}

  // The same raster order as in tiled/work.h.
  FPX_INLINE Block block_of(u32 work_tile) const {
    const u32 first = work_tile / (Spec::kRasterN * m_blocks) * Spec::kRasterN;
    const u32 width = smaller<u32>(Spec::kRasterN, Spec::kNBlocks - first);
    const u32 inside = work_tile - first * m_blocks;
    return Block(args, first + inside % width, inside / width);
  }

  // Each producer wave copies the weights of its share of the consumer waves.
  FPX_INLINE static TileCoord produced_coord(const Block& block, int producer, int index,
                                             int k_tile) {
    const int served = producer * (kCopiedTiles / kTiles) + index / kTiles;
    return block.tile_coord(served * kWaveN, index % kTiles, k_tile);
  }

  FPX_INLINE void produce(const TensorMap& map) {
    const int producer = wave - Spec::kWaves;
    const bool leads = producer == 0 && lane == 0;
    if (leads) prefetch_map(map);
    if (lane < smaller(+kEarlyTiles, end_tile - first_tile)) {
      const Block block = block_of(first_work_tile);
      FPX_UNROLL
      for (int i = 0; i < kCopiedTiles; ++i) {
        PackedTile<Spec>::prefetch(produced_coord(block, producer, i, first_tile + lane));
      }
    }
    pdl_wait();
    _Pragma("unroll 1") for (u32 work_tile = first_work_tile; work_tile < work_tiles;
                             work_tile += block_count()) {
      const Block block = block_of(work_tile);
      const u8* vectors[kCopiedTiles];
      FPX_UNROLL
      for (int i = 0; i < kCopiedTiles; ++i) {
        vectors[i] = PackedTile<Spec>::address(produced_coord(block, producer, i, first_tile))
                         .plus(16 * lane);
      }
      _Pragma("unroll 1") for (int tile = first_tile; tile < end_tile; ++tile, pipeline.advance()) {
        FPX_UNROLL
        for (int box = 0; box < kTileBoxes; ++box) {
          const Barrier full = pipeline.full(pipeline.stage + box);
          if (box == 0 || producer == 0)
            pipeline.empty(pipeline.stage + box).wait(pipeline.phase ^ 1);
          if (leads) {
            full.arrive_and_expect(pipeline.kBytes);
            tma_load(pipeline.box(box), map, (tile * kTileBoxes + box) * kBoxBytes,
                     block.first_token, full);
          }
          sync_wave();
          if (box != 0) continue;
          static_for<kCopiedTiles>([&](auto index) {
            constexpr int kIndex = decltype(index)::value;
            SharedTile<Spec>::template start_copy<kIndex * SharedTile<Spec>::kBytes>(
                pipeline.weights(producer * kCopiedTiles), vectors[kIndex], lane);
            vectors[kIndex] += Spec::layout().tile_bytes();
            fence_operand(vectors[kIndex]);
          });
          full.arrive_after_cp_async();
        }
      }
      if constexpr (Spec::kSplitK > 1) break;
    }
    cp_async_wait_all();
  }

  // Decodes a batch of slices and issues their wgmmas. It returns once the previous batch is done.
  template <int kFirstSlice>
  FPX_INLINE void multiply_batch(const UnpackedTile<Spec> (&weights)[kTiles], const Output& output,
                                 Groups& groups, Accumulator& acc) const {
    WeightFragment pairs[kBatchSlices][kTiles];
    static_for<kBatchSlices * kTiles>([&](auto index) {
      constexpr int kTile = decltype(index)::value % kTiles;
      constexpr int kSlice = kFirstSlice + decltype(index)::value / kTiles;
      WeightFragment& own = pairs[kSlice - kFirstSlice][kTile];
      weights[kTile].template decode<kSlice>(own);
      if constexpr (Spec::kRoundsWeights) {
        FPX_UNROLL
        for (int row = 0; row < 2; ++row) {
          ScaledPairs<Spec>::template scale<kSlice>(own[row], weights[kTile], row,
                                                    output.weight_scales[kTile][row]);
        }
      }
      FPX_UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (kMayNeedNoDecoding) renew(own[i / 2][i % 2], u32(args.size_m >> 63));
        fence_operand(own[i / 2][i % 2]);
      }
    });
    if constexpr (kFirstSlice == kBoxSlices) pipeline.full(pipeline.stage + 1).wait(pipeline.phase);
    const i64 operand = smem_descriptor(pipeline.box(kFirstSlice / kBoxSlices));
    constexpr bool kStartsGroup = kAccumulatesGroups && kFirstSlice % Groups::kSlices == 0;
    wgmma_fence();
    static_for<kBatchSlices * kTiles>([&](auto index) {
      constexpr int kTile = decltype(index)::value % kTiles;
      constexpr int kSlice = decltype(index)::value / kTiles;
      Spec::template multiply<!kStartsGroup || kSlice != 0>(
          pairs[kSlice][kTile], operand + (kFirstSlice % kBoxSlices + kSlice) * 2,
          (kAccumulatesGroups ? groups.of_slice(kFirstSlice) : acc)[kTile]);
      if constexpr (kAccumulatesGroups && Groups::kHasOffsets && kTile == 0) {
        Spec::template multiply<!kStartsGroup || kSlice != 0>(
            groups.ones, operand + (kFirstSlice % kBoxSlices + kSlice) * 2,
            groups.sums_of_slice(kFirstSlice));
      }
    });
    wgmma_commit();
    wgmma_wait<1>();
    if constexpr (kStartsGroup) {
      if constexpr (kFirstSlice > 0) groups.end_group(kFirstSlice - 1, acc);
      groups.template begin_group<kFirstSlice>(weights);
    }
  }

  FPX_INLINE void release(u32 stage, bool exists = true) const {
    pipeline.empty(stage).arrive_if(exists && lane == 0);
  }

  FPX_INLINE void run_work_tile(u32 work_tile, int turn_tile) {
    const Block block = block_of(work_tile);
    const Output output(block, wave, rank);
    if constexpr (Output::kStagesLowRank) output.staged_low_rank(pipeline.end()).start_copies();
    Groups groups;
    if constexpr (kAccumulatesGroups) groups.start(u32(args.size_m >> 63));
    Accumulator acc = {};
    fence_operands(acc);
    _Pragma("unroll 1") for (int tile = first_tile; tile < end_tile; ++tile, pipeline.advance()) {
      pipeline.full(pipeline.stage).wait(pipeline.phase);
      UnpackedTile<Spec> weights[kTiles];
      FPX_UNROLL
      for (int i = 0; i < kTiles; ++i) {
        weights[i].unpack_shuffled(
            SharedTile<Spec>::read(pipeline.weights(wave * kTiles + i), lane));
      }
      if constexpr (kAccumulatesGroups) {
        // With another group in flight from before the loop's jump, ptxas serializes all wgmmas.
        wgmma_wait<0>();
        groups.end_group(kSteps - 1, acc);
      }
      if (Spec::kPingPongTiles > 0 && tile == turn_tile) ping_pong_arrive();
      static_for<kTileBoxes * kBoxSlices / kBatchSlices>([&](auto batch) {
        constexpr int kSlice = decltype(batch)::value * kBatchSlices;
        multiply_batch<kSlice>(weights, output, groups, acc);
        if constexpr (kSlice == 0) release(pipeline.previous_stage(), tile > first_tile);
        if constexpr (kSlice == kBoxSlices) release(pipeline.stage);
      });
    }
    wgmma_wait<0>();
    if constexpr (kAccumulatesGroups) groups.end_group(kSteps - 1, acc);
    fence_operands(acc);
    release(pipeline.previous_stage());
    typename Output::Accumulator totals;
    FPX_UNROLL
    for (int i = 0; i < kTiles * Spec::kBlockM / 2; ++i) {
      totals[i % kTiles][i / kTiles] = static_cast<float>(acc[i % kTiles][i / kTiles]);
    }
    if constexpr (Spec::kSplitK > 1)
      output.reduce_split_k(totals, pipeline.end(), pipeline.spare_barrier());
    if (Spec::kSplitK > Output::kOctets && rank >= Output::kOctets) return;
    if constexpr (Spec::kHasLowRank) output.add_low_rank(totals, pipeline.end());
    // After the split-K reduction the pipeline's memory is free, so the epilogue reuses it.
    output.store(totals, Spec::kSplitK > 1 ? pipeline.start : pipeline.end());
  }

  FPX_INLINE void consume() {
    pdl_wait();
    pdl_trigger();
    if constexpr (Spec::kSplitK > 1) return run_work_tile(first_work_tile, -1);
    // Ping-pong: the second warpgroup starts late, so that one multiplies while the other stores.
    const bool lags = Spec::kPingPongTiles > 0 && first_work_tile + block_count() < work_tiles;
    if (lags && wave >= 4) ping_pong_wait();
    _Pragma("unroll 1") for (u32 work_tile = first_work_tile; work_tile < work_tiles;
                             work_tile += block_count()) {
      run_work_tile(work_tile,
                    lags && wave < 4 && work_tile == first_work_tile ? Spec::kPingPongTiles : -1);
    }
  }

  FPX_INLINE void run(const TensorMap& map) {
    pipeline.init_barriers();
    if (Spec::kSplitK > 1 && thread_index() == 0)
      Output::expect_split_k(pipeline.spare_barrier(), rank);
    if constexpr (Spec::kHasPairTable) PairTable<Spec>::fill();
    sync_block();
    if constexpr (Spec::kSplitK > 1) arrive_at_cluster();
    if (wave < Spec::kWaves) {
      acquire_registers<Spec::kConsumerRegisters>();
      consume();
    } else {
      release_registers<Spec::kProducerRegisters>();
      produce(map);
      if constexpr (Spec::kSplitK > 1) wait_for_cluster();
    }
  }
};

template <class Spec>
FPX_INLINE void warpgroup(const LinearArguments<Spec::kSegments>& args, const TensorMap& map) {
  Warpgroup<Spec>(args).run(map);
}

}  // namespace fpx
