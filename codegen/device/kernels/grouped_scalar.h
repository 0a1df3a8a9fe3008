// The grouped kernel for what no matrix unit serves: float32, and formats with no fused kernel. It
// is slow, but unlike the vendor's GEMM it needs no counts on the host.
//
// A block takes 16 rows and a tile of pairs. It dequantizes each weight tile to float32 in shared
// memory, and the four threads of a row then take its k in turn.
#pragma once

#include "codegen/device/common/epilogues.h"
#include "codegen/device/gemm/expert_pairs.h"
#include "codegen/device/kernels/dequantize.h"

namespace fpx {

template <class Spec>
struct Scalar {
  using Value = typename Spec::Value;
  struct InFloat32 : Spec {
    using Value = float;
    using Input = float;
    static constexpr int kWeights = 1;
  };
  using Decoder = Dequantize<InFloat32>;
  using Pairs = ExpertPairs<Spec>;
  static_assert(Spec::kThreads == kChunks);

  const LinearArguments<Spec::kSegments>& args;
  const Pairs& pairs;
  int n_tile;

  const int row = n_tile * kTileN + thread_index() / kQuarters;
  const int quarter = thread_index() % kQuarters;
  u8* const decoded = shared_memory() + row % kTileN * Spec::kRowBytes;

  FPX_INLINE void decode(const WeightData& weight, int k_tile) const {
    const i64 tile = i64{n_tile} * Decoder::kKTiles + k_tile;
    sync_wave();
    Decoder::decode_chunk(weight.codes + tile * Spec::layout().tile_bytes(), quarter, row % kTileN,
                          static_cast<const float*>(weight.scales)[row],
                          reinterpret_cast<typename Decoder::Pair*>(decoded));
    sync_wave();
  }

  FPX_INLINE float dot(int token, int k_tile) const {
    const Value* const x =
        static_cast<const Value*>(args.x) + pairs.x_row(token) * args.x_stride + k_tile * kTileK;
    const int size_k = Spec::kK % kTileK == 0 ? kTileK : Spec::kK - k_tile * kTileK;
    float sum = 0;
    _Pragma("unroll 8") for (int k = quarter; k < smaller(size_k, kTileK); k += kQuarters) {
      sum += reinterpret_cast<const float*>(decoded)[k] * to_float(x[k]);
    }
    return sum;
  }

  // In shared memory, so that the loops over tokens need not be unrolled.
  FPX_INLINE float& own_sum(int token, int operand) const {
    auto* const sums = reinterpret_cast<float*>(shared_memory() + kTileN * Spec::kRowBytes);
    return sums[(token * Spec::kSegments + operand) * Spec::kThreads + thread_index()];
  }

  FPX_INLINE void multiply(int operand) const {
    const WeightData weight = pairs.moved(args.segment[operand]).weight;
    for (int token = 0; token < pairs.tile.count; ++token) own_sum(token, operand) = 0;
    _Pragma("unroll 1") for (int k_tile = 0; k_tile < Decoder::kKTiles; ++k_tile) {
      decode(weight, k_tile);
      _Pragma("unroll 1") for (int token = 0; token < pairs.tile.count; ++token) {
        own_sum(token, operand) += dot(token, k_tile);
      }
    }
  }

  FPX_INLINE float total(int token, int operand) const {
    const int lane = thread_index() % kLanes;
    float sum = own_sum(token, operand);
    sum += shuffle(sum, lane ^ 1);
    sum += shuffle(sum, lane ^ 2);
    if constexpr (Spec::kBiasMask == 0) return sum;
    const auto* const biases = static_cast<const Value*>(pairs.moved(args.segment[operand]).bias);
    return sum + to_float(biases[smaller(row, Pairs::kN - 1)]);
  }

  FPX_INLINE void run() const {
    FPX_UNROLL
    for (int i = 0; i < Spec::kSegments; ++i) multiply(i);
    _Pragma("unroll 1") for (int token = 0; token < pairs.tile.count; ++token) {
      float totals[Spec::kSegments];
      FPX_UNROLL
      for (int i = 0; i < Spec::kSegments; ++i) totals[i] = total(token, i);
      if (quarter != 0 || row >= Pairs::kN) continue;
      static_cast<Value*>(args.segment[0].out)[i64{pairs.pair(token)} * Pairs::kN + row] =
          round_to<Value>(Spec::Epilogue::apply(totals));
    }
  }
};

template <class Spec>
FPX_INLINE void scalar(const ExpertsArguments<Spec::kSegments>& args) {
  constexpr u32 kNTiles = ceil_div(Spec::size_n(0), kTileN);
  const auto pairs = ExpertPairs<Spec>::of_tile(args.routing, u32(block_x()) / kNTiles);
  const int n_tile = u32(block_x()) % kNTiles;
  if (pairs.has_products()) {
    Scalar<Spec>{args.linear, pairs, n_tile}.run();
  } else {
    pairs.template write_zeros<kTileN>(args.linear.segment[0].out, n_tile);
  }
}

}  // namespace fpx
