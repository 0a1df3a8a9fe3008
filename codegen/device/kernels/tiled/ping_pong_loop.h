// The main loop for CDNA's largest blocks, which have two waves on each SIMD.
//
// A wave alternates between two phases with a barrier after each: it reads and decodes its
// operands, and then it only multiplies. The block's second half runs one barrier behind the first,
// so that on each SIMD one wave keeps the matrix unit busy while the other prepares.
#pragma once

#include "codegen/device/gemm/wave_accumulator.h"
#include "codegen/device/kernels/tiled/copy_ring.h"

namespace fpx {

template <class Spec>
struct PingPongLoop : CopyRing<Spec> {
  using Ring = CopyRing<Spec>;
  using SharedX = typename Ring::SharedX;
  using Accumulator = WaveAccumulator<Spec>;
  using Ring::Ring;

  static constexpr int kMTiles = Accumulator::kMTiles;
  static constexpr int kHeld = smaller<int>(kMTiles, 128 / sizeof(Mma::XFragment));
  static_assert(kMTiles % kHeld == 0 && Spec::kWaves == 8);

  // A buffer is refilled from the first phase of the next stage on. By then the second half has
  // passed the barrier after its last reads, too.
  template <int kPart, int kSlice>
  FPX_INLINE void run_slice(int k_tile, const UnpackedTile<Spec> (&weights)[Accumulator::kTiles],
                            Accumulator& acc) {
    constexpr int kTileSlice = kPart * SharedX::kSlices + kSlice;
    typename Accumulator::Pairs pairs;
    static_for<kMTiles / kHeld>([&](auto phase) {
      constexpr int kFirst = decltype(phase)::value * kHeld;
      if constexpr (kSlice == 0 && kFirst == 0) this->template refill<kPart>(k_tile);
      Mma::XFragment x[kHeld];
      FPX_UNROLL
      for (int i = 0; i < kHeld; ++i) x[i] = this->fragment(kSlice * kMTiles + kFirst + i);
      if constexpr (kFirst == 0) Accumulator::template decode<SharedX, kTileSlice>(weights, pairs);
      schedule_barrier();
      if constexpr (kSlice == SharedX::kSlices - 1 && kFirst + kHeld == kMTiles) {
        this->advance();
      } else {
        Mma::sync_block_copying();
      }
      Mma::template set_priority<1>();
      schedule_barrier();
      static_for<kHeld>([&](auto i) {
        constexpr int kIndex = decltype(i)::value;
        acc.template multiply<kTileSlice, kFirst + kIndex>(weights, pairs, x[kIndex]);
      });
      schedule_barrier();
      Mma::template set_priority<0>();
      Mma::sync_block_copying();
      schedule_barrier();
    });
  }

  FPX_INLINE void run(Accumulator& acc) {
    const bool is_behind = wave_uniform(thread_index()) >= Spec::kThreads / 2;
    this->fill();
    Mma::template set_priority<0>();
    if (is_behind) Mma::sync_block_copying();
    _Pragma("unroll 1") for (int tile = this->k_tiles.first; tile < this->k_tiles.end; ++tile) {
      UnpackedTile<Spec> weights[Accumulator::kTiles];
      this->weights.unpack(weights);
      static_for<Ring::kParts * SharedX::kSlices>([&](auto slice) {
        constexpr int kSlice = decltype(slice)::value;
        run_slice<kSlice / SharedX::kSlices, kSlice % SharedX::kSlices>(tile, weights, acc);
      });
    }
    if (!is_behind) Mma::sync_block_copying();
    Ring::drain();
  }
};

}  // namespace fpx
