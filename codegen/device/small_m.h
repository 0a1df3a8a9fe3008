// The fused kernel for few tokens, which is bound by reading the weights.
//
// A block owns a few tiles of rows and kTokens tokens. Its waves split K, decode weights in
// registers, and add their sums through shared memory in a fixed order: there is no workspace, no
// atomic and no second launch.
#pragma once

#include "epilogues.h"
#include "pair_decoder.h"
#include "token_stage.h"
#include "unpack.h"

namespace fpx {

// A lane's share of one tile.
template <class Spec>
struct LaneTile {
  using Decoder = PairDecoder<Spec>;
  using Pairs = u32[Matrix::kLaneRows][Matrix::kLaneQuarters][2];

  Chunks<Spec, Matrix::kLaneRows> quarters[Matrix::kLaneQuarters];
  BlockScales<Spec, Matrix::kLaneRows> block_scales;

  FPX_INLINE void load(const u8* tile, int lane) {
    FPX_UNROLL
    for (int i = 0; i < Matrix::kLaneQuarters; ++i) {
      quarters[i].load(tile, Matrix::first_quarter(lane) + i, Matrix::first_row(lane));
    }
    block_scales.load(tile, Matrix::first_row(lane));
  }

  template <int kStep>
  FPX_INLINE void decode(Pairs& pairs) const {
    FPX_UNROLL
    for (int row = 0; row < Matrix::kLaneRows; ++row) {
      u32 factor = 0;
      if constexpr (Decoder::kHasBlockScales) {
        factor = Decoder::template block_factor<kStep>(block_scales.word(row, kStep));
      }
      FPX_UNROLL
      for (int i = 0; i < Matrix::kLaneQuarters; ++i) {
        const u32 quad = quarters[i].template quad<kStep>(row);
        pairs[row][i][0] = Decoder::template decode<0>(quad, factor);
        pairs[row][i][1] = Decoder::template decode<1>(quad, factor);
      }
    }
  }
};

template <class Spec>
struct SmallM {
  using Value = typename Spec::Value;
  using Epilogue = typename Spec::Epilogue;
  using Arguments = LinearArguments<Spec::kSegments>;

  static constexpr int kOperands = Epilogue::kOperands;
  static constexpr int kBlockRows = Spec::kRowTiles * kTileRows;
  static constexpr int kTiles = kOperands * Spec::kRowTiles;
  static constexpr int kTokenTiles = ceil_div(Spec::kTokens, Matrix::kTokens);
  static constexpr int kDepthTiles = ceil_div(Spec::kDepth, kTileDepth);
  static constexpr int kRounds = ceil_div(kDepthTiles, Spec::kWaves);
  static constexpr int kStages = smaller(Spec::kStages, kRounds);
  static constexpr int kPrefetchedRounds = 2;  // more would compete with the previous kernel
  static constexpr int kTileBytes = Spec::layout().tile_bytes();
  static constexpr int kWaveBytes = Spec::kTokens * Spec::kTokenBytes;
  static_assert(Spec::kThreads == Spec::kWaves * Matrix::kLanes && Spec::kThreads >= kBlockRows);
  static_assert(Spec::kTokenBytes >= larger(2 * kTileDepth, 4 * kTiles * kTileRows));

  const int lane = thread_index() % Matrix::kLanes;
  const int wave = wave_uniform(thread_index() / Matrix::kLanes);
  u8* const wave_shared = shared_memory() + wave * kWaveBytes;

  Segment segment[kOperands];
  bool has_bias[kOperands];
  int rows;       // of the block's segment
  int first_row;  // of the block, in its segment
  TokenStage<Spec> stage;
  LaneTile<Spec> weights[kStages][kTiles];
  Matrix::Sums sums[kTiles][kTokenTiles] = {};

  // Constant indices keep the arguments out of scratch memory.
  FPX_INLINE void find_segment(const Arguments& args) {
    int first_block = 0;
    static_for<Spec::kSegments / kOperands>([&](auto output) {
      constexpr int kFirst = decltype(output)::value * kOperands;
      constexpr int kRows = Spec::rows(kFirst);
      if (kFirst == 0 || block_x() >= first_block) {
        rows = kRows;
        first_row = (block_x() - first_block) * kBlockRows;
        FPX_UNROLL
        for (int i = 0; i < kOperands; ++i) {
          segment[i] = args.segment[kFirst + i];
          has_bias[i] = (Spec::kBiasMask >> (kFirst + i) & 1) != 0;
        }
      }
      first_block += ceil_div(kRows, kBlockRows);
    });
  }

  FPX_INLINE int depth_tile(int round) const { return round * Spec::kWaves + wave; }

  // Past an edge this repeats the last tile, whose sums are dropped or whose activations are zero.
  FPX_INLINE const u8* tile_address(int tile, int round) const {
    const int row_tile =
        smaller(first_row / kTileRows + tile % Spec::kRowTiles, (rows - 1) / kTileRows);
    const int inside = kDepthTiles % Spec::kWaves == 0
                           ? depth_tile(round)
                           : smaller(depth_tile(round), kDepthTiles - 1);
    return segment[tile / Spec::kRowTiles].codes +
           (i64{row_tile} * kDepthTiles + inside) * kTileBytes;
  }

  FPX_INLINE void load_weights(int slot, int round) {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      weights[slot][tile].load(tile_address(tile, round), lane);
    }
  }

  FPX_INLINE void prefetch_weights() const {
    if (lane >= smaller(+kPrefetchedRounds, kRounds)) return;
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) prefetch_to_l2(tile_address(tile, lane), kTileBytes);
  }

  FPX_INLINE void multiply(int slot) {
    static_for<kSteps>([&](auto step) {
      constexpr int kStep = decltype(step)::value;
      Matrix::Operand tokens[kTokenTiles];
      FPX_UNROLL
      for (int i = 0; i < kTokenTiles; ++i) {
        const int token = (i * Matrix::kTokens + Matrix::operand_token(lane)) % Spec::kTokens;
        tokens[i] = Matrix::load_tokens(
            wave_shared + token * Spec::kTokenBytes + kStep * kStepDepth * 2, lane);
      }
      FPX_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        typename LaneTile<Spec>::Pairs pairs;
        weights[slot][tile].template decode<kStep>(pairs);
        FPX_UNROLL
        for (int i = 0; i < kTokenTiles; ++i) {
          Matrix::multiply<Value>(pairs, tokens[i], sums[tile][i]);
        }
      }
    });
  }

  // One tile of K. kAfter counts the rounds after this one, as far as it matters. Activations are
  // asked for before weights because AMD's loads complete in order.
  template <int kAfter>
  FPX_INLINE void run_round(int slot, int round) {
    stage.template store<kAfter == 0>(wave_shared, depth_tile(round));
    sync_wave();
    if constexpr (kAfter >= 1) stage.load(depth_tile(round + 1));
    keep_order();
    multiply(slot);
    keep_order();
    if constexpr (kAfter >= kStages) load_weights(slot, round + kStages);
    sync_wave();
  }

  FPX_INLINE void accumulate() {
    constexpr int kSteadyRounds = (kRounds - kStages) / kStages * kStages;
    _Pragma("unroll 1") for (int round = 0; round < kSteadyRounds; round += kStages) {
      FPX_UNROLL
      for (int slot = 0; slot < kStages; ++slot) run_round<kStages>(slot, round + slot);
    }
    static_for<kRounds, kSteadyRounds>([&](auto round) {
      constexpr int kRound = decltype(round)::value;
      run_round<kRounds - 1 - kRound>(kRound % kStages, kRound);
    });
  }

  // Each wave's sums take the place of its activations.
  FPX_INLINE static float& partial_sum(u8* of_wave, int token, int row) {
    return reinterpret_cast<float*>(of_wave + token * Spec::kTokenBytes)[row];
  }

  FPX_INLINE void share_sums() {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      FPX_UNROLL
      for (int i = 0; i < kTokenTiles * Matrix::kSums; ++i) {
        const int token_tile = i / Matrix::kSums;
        const int sum = i % Matrix::kSums;
        const int token = token_tile * Matrix::kTokens + Matrix::sum_token(lane, sum);
        if (token < Spec::kTokens) {
          partial_sum(wave_shared, token, tile * kTileRows + Matrix::sum_row(lane, sum)) =
              sums[tile][token_tile][sum];
        }
      }
    }
    sync_block();
  }

  // What a thread needs to finish its row. Read early, so that the end does not wait on memory.
  struct RowTerms {
    float scale[kOperands];
    Value bias[kOperands];
  };

  FPX_INLINE RowTerms load_row_terms() const {
    const int row = smaller(first_row + thread_index() % kBlockRows, rows - 1);
    RowTerms terms{};
    FPX_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      terms.scale[i] = segment[i].scales[row];
      if (has_bias[i]) terms.bias[i] = static_cast<const Value*>(segment[i].bias)[row];
    }
    return terms;
  }

  FPX_INLINE void finish(const RowTerms& terms, i64 first_token) const {
    constexpr int kTokensAtOnce = Spec::kThreads / kBlockRows;
    const int row = thread_index() % kBlockRows;
    if (first_row + row >= rows || thread_index() >= kTokensAtOnce * kBlockRows) return;
    for (int token = thread_index() / kBlockRows; token <= stage.last_token;
         token += kTokensAtOnce) {
      float operands[kOperands];
      FPX_UNROLL
      for (int i = 0; i < kOperands; ++i) {
        float sum = 0;
        FPX_UNROLL
        for (int other = 0; other < Spec::kWaves; ++other) {
          sum += partial_sum(shared_memory() + other * kWaveBytes, token, i * kBlockRows + row);
        }
        operands[i] = sum * power_of_two(-PairDecoder<Spec>::kExponent) * terms.scale[i] +
                      to_float(terms.bias[i]);
      }
      static_cast<Value*>(segment[0].out)[(first_token + token) * rows + first_row + row] =
          round_to<Value>(Epilogue::apply(operands));
    }
  }

  FPX_INLINE void run(const Arguments& args) {
    find_segment(args);
    const i64 first_token = i64{block_y()} * Spec::kTokens;
    stage.x = static_cast<const u8*>(args.x) + 2 * first_token * args.x_stride;
    stage.token_bytes = 2 * args.x_stride;
    stage.last_token = smaller<i64>(args.tokens - first_token, Spec::kTokens) - 1;
    stage.lane = lane;

    prefetch_weights();
    wait_for_previous_kernel();
    if constexpr (Spec::kYieldsEarly) let_next_kernel_start();
    const RowTerms terms = load_row_terms();
    load_weights(0, 0);
    stage.load(depth_tile(0));
    FPX_UNROLL
    for (int slot = 1; slot < kStages; ++slot) load_weights(slot, slot);
    accumulate();
    if constexpr (!Spec::kYieldsEarly) let_next_kernel_start();
    share_sums();
    finish(terms, first_token);
  }
};

template <class Spec>
FPX_INLINE void small_m(const LinearArguments<Spec::kSegments>& args) {
  SmallM<Spec> block;
  block.run(args);
}

}  // namespace fpx
