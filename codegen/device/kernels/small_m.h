// The small-M kernel. With few tokens a linear is bound by memory, so its aim is to read each
// weight once, with as many loads in flight as possible.
//
// A block computes Spec::kBlockM tokens by Spec::kNTiles tiles of 16 rows. Its waves split K: wave
// w takes K tiles w, w + kWaves, and so on, one in each iteration. A wave loads its weights
// straight into registers, kStages iterations ahead, decodes them there, and multiplies them by
// activations that it stages in its own part of shared memory. So the main loop has no block
// barrier.
//
// A group's scale is applied in the main loop (gemm/group_accumulator.h), and a row's scale in the
// epilogue (gemm/output_block.h). common/layout.h explains tiles, steps and quads.
//
// At the end the waves' accumulators are reduced through shared memory in a fixed order. That needs
// no scratch memory and no second launch, unless N is so low that blocks split K too
// (gemm/split_k.h). The waves of all those blocks then take the K tiles in turn. The Spec is
// written by codegen/emitter.cpp.
#pragma once

#include "codegen/device/gemm/low_rank.h"
#include "codegen/device/gemm/split_k.h"
#include "codegen/device/gemm/wave_accumulator.h"
#include "codegen/device/gemm/x_loader.h"
#include "codegen/device/gemm/x_normalizer.h"

namespace fpx {

template <class Spec>
struct SmallM {
  static constexpr int kBlockN = Spec::kNTiles * kTileN;
  using Block = typename Spec::template Block<kBlockN>;
  using SharedX = XLayout<Spec::kBlockM, kSteps>;
  using Accumulator = WaveAccumulator<Spec>;

  static constexpr int kTiles = Accumulator::kTiles;
  static constexpr int kIterationTiles = Spec::kSplitK * Spec::kWaves;
  static constexpr int kIterations = ceil_div(Block::kKTiles, kIterationTiles);
  static constexpr int kStages = smaller(Spec::kStages, kIterations);
  static constexpr bool kNormalizes = Spec::kNorm != NormKind::none;  // one token a block
  // Slow iterations, or a single stage, leave too few loads in flight. So the weights are also
  // prefetched to L2, which only sm_90 and later can do.
  static constexpr bool kPrefetchesAhead =
      Spec::kBlockM >= 16 && (kStages == 1 || Spec::layout().scales_accumulators());
  // On NVIDIA the next activations are loaded before sync_wave(), which ptxas moves no load past.
  // Short of registers, it would otherwise sink them to the iteration's end, and expose their
  // latency.
  static constexpr bool kPinsXLoads = kBarrierKeepsLoadsInFlight && Spec::kBlockM <= 2;
  static constexpr int kWaveBytes = Spec::kWaveBytes;
  // Whether every wave's every tile lies inside K.
  static constexpr bool kEven = Spec::kK % (kTileK * kIterationTiles) == 0;
  static constexpr int kTokensAtOnce = Spec::kThreads / kBlockN;  // in the epilogue
  static_assert(Spec::kThreads == Spec::kWaves * kLanes && Spec::kThreads >= kBlockN);
  static_assert(kWaveBytes >= larger(+SharedX::kBytes, Spec::kBlockM* Spec::kTokenBytes));

  const int lane = thread_index() % kLanes;
  const int wave = wave_uniform(thread_index() / kLanes);
  u8* const wave_shared = shared_memory() + wave * kWaveBytes;

  const SplitK<Spec, kBlockN> split;
  const Block block;
  XLoader<Spec, SharedX, kLanes, kEven> x_loader;
  const InputNorm& norm;
  PackedTile<Spec> weights[kStages][kTiles];
  Accumulator acc;

  FPX_INLINE SmallM(const LinearArguments<Spec::kSegments>& args, float* partials)
      : split(partials),
        block(block_of(args, split.n_block, split.m_block)),
        x_loader(args, block, lane),
        norm(args.norm) {}

  FPX_INLINE SmallM(const LinearArguments<Spec::kSegments>& args, const Block& own)
      : split(nullptr), block(own), x_loader(args, block, lane), norm(args.norm) {}

  FPX_INLINE static Block block_of(const LinearArguments<Spec::kSegments>& args, int n_block,
                                   int m_block) {
    Block own(args, n_block, m_block);
    if constexpr (kNormalizes) {
      own.first_token = m_block;
      own.last_token = 0;
    }
    return own;
  }

  FPX_INLINE XNormalizer<Spec> normalizer() const {
    return {norm, reinterpret_cast<const typename XNormalizer<Spec>::Vector*>(x_loader.x)};
  }

  // The main loop then takes its activations from shared memory.
  FPX_INLINE void normalize() {
    u8* const token = shared_memory() + Spec::kWaves * kWaveBytes;
    normalizer().write(token);
    x_loader.x = token;
  }

  FPX_INLINE int k_tile(int iteration) const {
    return block.staggered(iteration * kIterationTiles + split.index * Spec::kWaves + wave);
  }

  // Past K it is clamped to the last tile, which is then multiplied by zeros.
  FPX_INLINE TileCoord tile_coord(int tile, int iteration) const {
    return block.tile_coord(0, tile,
                            Block::kKTiles % kIterationTiles == 0
                                ? k_tile(iteration)
                                : smaller(k_tile(iteration), Block::kKTiles - 1));
  }

  FPX_INLINE void load_weights(int stage, int iteration) {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      weights[stage][tile].template load<Reuse::none>(tile_coord(tile, iteration), lane);
    }
  }

  FPX_INLINE void prefetch_weights(int iteration) const {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile)
      PackedTile<Spec>::prefetch(tile_coord(tile, iteration));
  }

  FPX_INLINE void multiply(int stage) {
    UnpackedTile<Spec> unpacked[kTiles];
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) unpacked[tile].unpack(weights[stage][tile]);
    acc.template add<SharedX, 0>(unpacked, wave_shared, lane);
  }

  // Multiplies this iteration's K tile, and issues the loads of later ones. kAfter is the number of
  // iterations left; the steady-state loop passes kStages, which means that many or more. The
  // activations' loads go first, because AMD's loads complete in order and the weights are needed
  // later.
  template <int kAfter>
  FPX_INLINE void run_iteration(int stage, int iteration) {
    x_loader.template store<(kEven || kAfter > 0)>(wave_shared, k_tile(iteration));
    if constexpr (!kPinsXLoads) sync_wave();
    if constexpr (kAfter >= 1) x_loader.load(k_tile(iteration + 1));
    if constexpr (kPinsXLoads) sync_wave();
    schedule_barrier();
    if (kPrefetchesAhead && kAfter >= kStages && lane == 0) prefetch_weights(iteration + kStages);
    // Past K, an infinite code times zero would be NaN.
    constexpr bool kMaySkip = kAfter == 0 && Spec::layout().element.encoding == Encoding::ieee;
    if (!kMaySkip || k_tile(iteration) < Block::kKTiles) multiply(stage);
    if constexpr (kAfter >= kStages) load_weights(stage, iteration + kStages);
    sync_wave();
  }

  // The steady state always has more to load. The last iterations drain the pipeline, unrolled.
  FPX_INLINE void main_loop() {
    constexpr int kSteadyIterations = (kIterations - kStages) / kStages * kStages;
    _Pragma("unroll 1") for (int iteration = 0; iteration < kSteadyIterations;
                             iteration += kStages) {
      FPX_UNROLL
      for (int stage = 0; stage < kStages; ++stage)
        run_iteration<kStages>(stage, iteration + stage);
    }
    static_for<kIterations, kSteadyIterations>([&](auto iteration) {
      constexpr int kIteration = decltype(iteration)::value;
      run_iteration<kIterations - 1 - kIteration>(kIteration % kStages, kIteration);
    });
  }

  FPX_INLINE bool has_output(int row) const {
    return block.first_row + row < block.size_n && thread_index() < kTokensAtOnce * kBlockN;
  }

  FPX_INLINE void store_output(const float (&totals)[Block::kOperands], int token, int row,
                               const typename Block::RowParams& params) const {
    const auto own = block.template load_token_params<1>(token, row);
    *block.out(token, row, own) =
        round_to<typename Spec::Value>(Block::finish(totals, params, own, 0));
  }

  // Each thread adds up the waves' partial results for one row, and applies the epilogue.
  FPX_INLINE void reduce_and_store(int row, const typename Block::RowParams& params) const {
    if (!has_output(row)) return;
    for (int token = thread_index() / kBlockN; token <= block.last_token; token += kTokensAtOnce) {
      float totals[Block::kOperands] = {};
      FPX_UNROLL
      for (int i = 0; i < Block::kOperands; ++i) {
        FPX_UNROLL
        for (int other = 0; other < Spec::kWaves; ++other) {
          totals[i] += *Accumulator::shared_result(shared_memory() + other * kWaveBytes, token,
                                                   i * kBlockN + row);
        }
        if constexpr (Spec::kSplitK > 1)
          split.template partial<1>(token, split.index, i, row) = {totals[i]};
      }
      if constexpr (Spec::kSplitK == 1) store_output(totals, token, row, params);
    }
  }

  FPX_INLINE void reduce_splits() const {
    pdl_wait();
    pdl_trigger();
    const int row = thread_index() % kBlockN;
    if (!has_output(row)) return;
    const auto params = block.load_params(row);
    for (int token = split.index * kTokensAtOnce + thread_index() / kBlockN;
         token <= block.last_token; token += Spec::kSplitK * kTokensAtOnce) {
      float totals[Block::kOperands];
      FPX_UNROLL
      for (int i = 0; i < Block::kOperands; ++i)
        totals[i] = split.template total<1>(token, i, row).of[0];
      store_output(totals, token, row, params);
    }
  }

  FPX_INLINE void run() {
    // Under PDL the previous kernel may still be running, and only prefetches are safe. More
    // than one iteration's would compete with it, and any would delay a norm's own loads.
    if (!kNormalizes && lane == 0) prefetch_weights(0);
    if (kNormalizes && split.n_block == 0 && thread_index() == 0) normalizer().prefetch_operands();
    pdl_wait();
    if constexpr (Spec::kEarlyPdl) pdl_trigger();
    if (block.is_past_n()) return;
    // The row's scale and bias are loaded now, so that the epilogue does not wait for them.
    const int row = thread_index() % kBlockN;
    const auto params = block.load_params(row);
    load_weights(0, 0);
    if constexpr (kNormalizes) normalize();
    x_loader.load(k_tile(0));
    schedule_barrier();
    FPX_UNROLL
    for (int stage = 1; stage < kStages; ++stage) load_weights(stage, stage);
    if constexpr (Spec::kHasPairTable) {
      PairTable<Spec>::fill();
      sync_block();
    }
    main_loop();
    if constexpr (!Spec::kEarlyPdl) pdl_trigger();
    if constexpr (Accumulator::kHasGroupColumns) acc.group.add_copies(acc.acc);
    if constexpr (Spec::kHasLowRank)
      add_low_rank<Spec>(acc, block, 0, split.index == 0, wave, Spec::kWaves);
    // Each wave's results overwrite its activations.
    acc.template store_results<Spec::kBlockM>(wave_shared, 0, lane);
    sync_block();
    reduce_and_store(row, params);
  }
};

template <class Spec>
FPX_INLINE void small_m(const LinearArguments<Spec::kSegments>& args) {
  SmallM<Spec>(args, nullptr).run();
}

template <class Spec>
FPX_INLINE void small_m(const SplitKArguments<Spec::kSegments>& args) {
  if (args.is_reduction != 0) {
    SmallM<Spec>(args.linear, args.partials).reduce_splits();
  } else {
    SmallM<Spec>(args.linear, args.partials).run();
  }
}

}  // namespace fpx
