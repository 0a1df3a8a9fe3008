// Multiplies a packed tile by a few tokens, with no decoded copy. Codes become float16 in two or
// three bit operations, and the processor widens those, subnormals too, at full speed.
#pragma once

#include <immintrin.h>

#include "csrc/cpu/tile_decoder.h"

namespace fpx::cpu {
namespace {  // NOLINT(misc-anonymous-namespace-in-header)

using Shorts = short __attribute__((vector_size(4 * kLanes)));

// Half of the lanes of `pairs`, each now two lanes; and two floats, repeated.
#ifdef FPX_AVX512
template <int kHalf>
Floats widen(Bits pairs) {
  const auto all = __builtin_bit_cast(__m512i, pairs);
  return _mm512_maskz_cvtph_ps(0xFFFF, _mm512_maskz_extracti64x4_epi64(0xF, all, kHalf));
}
inline Floats repeat_pair(const float* pair) {
  return _mm512_castpd_ps(_mm512_set1_pd(load<double>(pair)));
}
#else
template <int kHalf>
Floats widen(Bits pairs) {
  return _mm256_cvtph_ps(_mm256_extracti128_si256(__builtin_bit_cast(__m256i, pairs), kHalf));
}
inline Floats repeat_pair(const float* pair) {
  return _mm256_castpd_ps(_mm256_set1_pd(load<double>(pair)));
}
#endif

template <Layout kLayout>
struct PackedDot {
  using Decoder = TileDecoder<kLayout>;
  static constexpr Element kElement = kLayout.element;
  static constexpr bool kHasBlockScales = kLayout.has_block_scales();

  // Bytes kByte and kByte + 2 of each quad, as float16: the value times 2^(its bias - 15).
  template <int kByte>
  static Bits place_pairs(Bits quads) {
    constexpr int kPosition = 10 - kElement.mantissa_bits;
    constexpr int kShift = 8 + magnitude_shift(kElement) - kPosition;
    constexpr u32 kMask = (0x8000U | kElement.magnitude_mask() << kPosition) * 0x10001U;
    const auto on_top = __builtin_bit_cast(Shorts, shift_up<8 - 8 * kByte>(quads));
    return __builtin_bit_cast(Bits, on_top >> kShift) & kMask;
  }

  template <int kHalf>
  static Floats repeat_lanes(Floats rows) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return Floats{rows[(kHalf * kLanes + kLane) / 2]...};
    }(std::make_integer_sequence<int, kLanes>{});
  }

  // Each row's sums over even and odd k lie side by side.
  static void add_quarter(const u8* tile, int chunk, const float* x, const Floats (&scales)[kSteps],
                          Floats (&sums)[2][2]) {
    Bits words[Decoder::kBits];
    Decoder::load_chunks(tile, chunk, words);
    static_for<kSteps>([&](auto step) {
      constexpr int kStep = decltype(step)::value;
      const Bits quads = Decoder::template gather_quads<kStep>(words);
      const Bits near = place_pairs<0>(quads);
      const Bits far = place_pairs<1>(quads);
      const Floats near_x = repeat_pair(x + i64{kStep} * kStepDepth);
      const Floats far_x = repeat_pair(x + i64{kStep} * kStepDepth + kStepDepth / 2);
      static_for<2>([&](auto half) {
        constexpr int kHalf = decltype(half)::value;
        if constexpr (kHasBlockScales) {
          sums[kHalf][kStep % 2] += (widen<kHalf>(near) * near_x + widen<kHalf>(far) * far_x) *
                                    repeat_lanes<kHalf>(scales[kStep]);
        } else {
          sums[kHalf][0] += widen<kHalf>(near) * near_x;
          sums[kHalf][1] += widen<kHalf>(far) * far_x;
        }
      });
    });
  }

  __attribute__((flatten)) static void run(const u8* tile, const float* row_scales, const float* x,
                                           float* sums) {
    constexpr float kRestore = 1 << (15 - kElement.bias());
    for (int row = 0; row < kTileRows; row += kLanes) {
      Floats scales[kSteps];
      Decoder::load_block_scales(tile, row, scales);
      Floats partial[2][2] = {};
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        add_quarter(tile, kTileRows * quarter + row, x + i64{2} * quarter, scales, partial);
      }
      const Floats pairs[2] = {partial[0][0] + partial[0][1], partial[1][0] + partial[1][1]};
      const auto* const bytes = reinterpret_cast<const u8*>(pairs);
      const Floats total = __builtin_bit_cast(Floats, load_every_other<0>(bytes)) +
                           __builtin_bit_cast(Floats, load_every_other<1>(bytes));
      store(sums + row,
            load<Floats>(sums + row) + total * kRestore * load<Floats>(row_scales + row));
    }
  }
};

}  // namespace
}  // namespace fpx::cpu
