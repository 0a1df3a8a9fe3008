// The main loop with asynchronous copies.
//
// The activations' fragments are read a few MMAs ahead, across stages too. So a stage's barrier
// comes before its last MMAs, which hide the first reads of the next one.
#pragma once

#include "codegen/device/gemm/wave_accumulator.h"
#include "codegen/device/kernels/tiled/copy_ring.h"

namespace fpx {

template <class Spec>
struct CopyLoop : CopyRing<Spec> {
  using Ring = CopyRing<Spec>;
  using SharedX = typename Ring::SharedX;
  using Accumulator = WaveAccumulator<Spec>;
  using Ring::Ring;

  static constexpr int kFragments = SharedX::kSlices * Accumulator::kMTiles;
  static constexpr int kHeld = kFragments % 4 == 0 && sizeof(Mma::XFragment) == 16 ? 4 : 2;
  static_assert(kFragments % kHeld == 0);
  // The next weights are read from shared memory early too, if the registers allow.
  static constexpr bool kReceivesEarly = sizeof(Accumulator::acc) <= 4 * 128;

  Mma::XFragment x[kHeld];

  FPX_INLINE void run_tile(int k_tile, Accumulator& acc) {
    UnpackedTile<Spec> weights[Accumulator::kTiles];
    if constexpr (!kReceivesEarly) this->weights.receive();
    this->weights.unpack(weights);
    static_for<Ring::kParts>([&](auto part) {
      constexpr int kPart = decltype(part)::value;
      acc.template add_fragments<SharedX, kPart>(weights, [&](auto index) FPX_LAMBDA {
        constexpr int kIndex = decltype(index)::value;
        constexpr int kAhead = kIndex + kHeld - 1;
        if constexpr (kIndex == 0) this->template refill<kPart>(k_tile);
        if constexpr (kAhead == kFragments) this->advance();
        x[kAhead % kHeld] = this->fragment(kAhead % kFragments);
        if constexpr (kReceivesEarly && kAhead == kFragments && kPart == Ring::kParts - 1)
          this->weights.receive();
        return x[kIndex % kHeld];
      });
    });
  }

  FPX_INLINE void run(Accumulator& acc) {
    this->fill();
    if constexpr (kReceivesEarly) this->weights.receive();
    FPX_UNROLL
    for (int i = 0; i < kHeld - 1; ++i) x[i] = this->fragment(i);
    _Pragma("unroll 1") for (int tile = this->k_tiles.first; tile < this->k_tiles.end; ++tile) {
      run_tile(tile, acc);
    }
    Ring::drain();
  }
};

}  // namespace fpx
