// A vector's lanes are rows of the weight. Everything here has internal linkage or is evaluated at
// compile time: the linker must not pick an AVX-512 copy of a function that others share.
#include "csrc/cpu/block_kernels.h"

#include <utility>

#include "codegen/format.h"

namespace fpx::cpu {
namespace {

#if defined(FPX_AVX512)
constexpr int kLanes = 16;
constexpr int kTokensAtOnce = 8;
#elif defined(FPX_AVX2)
constexpr int kLanes = 8;
constexpr int kTokensAtOnce = 6;
#else
constexpr int kLanes = 4;
constexpr int kTokensAtOnce = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Bits = u32 __attribute__((vector_size(4 * kLanes)));

template <class Vector>
Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

void store(float* to, Floats vector) { __builtin_memcpy(to, &vector, sizeof vector); }

template <int kShift>
Bits shift_up(Bits bits) {
  if constexpr (kShift >= 0) {
    return bits << kShift;
  } else {
    return bits >> -kShift;
  }
}

// Word kWord of each of kLanes pairs of words.
template <int kWord, int... kLane>
Bits load_every_other(const u8* pairs, std::integer_sequence<int, kLane...>) {
  const Bits low = load<Bits>(pairs);
  const Bits high = load<Bits>(pairs + sizeof(Bits));
#ifdef __clang__
  return __builtin_shufflevector(low, high, (2 * kLane + kWord)...);
#else
  return __builtin_shuffle(low, high, Bits{(2 * kLane + kWord)...});
#endif
}

template <int kWord>
Bits load_every_other(const u8* pairs) {
  return load_every_other<kWord>(pairs, std::make_integer_sequence<int, kLanes>{});
}

// decode_code, for byte kByte of each lane. Float32 subnormals would be slow here.
template <Element kElement, int kByte>
Floats decode_byte(Bits quads) {
  constexpr int kPosition = 23 - kElement.mantissa_bits;
  constexpr int kShift = kPosition - 8 * kByte - magnitude_shift(kElement);
  constexpr u32 kMask = kElement.magnitude_mask() << kPosition;
  constexpr u32 kRebias = static_cast<u32>(127 - kElement.bias()) << 23;
  constexpr float kSmallestNormal = __builtin_bit_cast(float, kRebias + (1U << 23));

  const auto normal = __builtin_bit_cast(Floats, (shift_up<kShift>(quads) & kMask) + kRebias);
  const Floats subnormal = 2 * normal - kSmallestNormal;
  const Floats magnitude = subnormal < normal ? subnormal : normal;
  const Bits sign = shift_up<24 - 8 * kByte>(quads) & 0x80000000U;
  return __builtin_bit_cast(Floats, __builtin_bit_cast(Bits, magnitude) | sign);
}

template <Layout kLayout>
struct TileDecoder {
  static constexpr int kBits = kLayout.element.bits();

  static void load_chunks(const u8* tile, int chunk, Bits (&words)[kBits]) {
    static_for<kBits>([&](auto index) {
      constexpr int kWord = decltype(index)::value;
      constexpr int kPlane = kLayout.word_offset(0, kWord / 2 * 2);
      constexpr int kStride = kLayout.word_offset(1, kWord) - kLayout.word_offset(0, kWord);
      const u8* const from = tile + kPlane + i64{kStride} * chunk;
      words[kWord] = kStride == 4 ? load<Bits>(from) : load_every_other<kWord % 2>(from);
    });
  }

  template <int kStep>
  static Bits gather_quads(const Bits (&words)[kBits]) {
    Bits quads{};
    static_for<quad_pieces(kLayout.element, kStep).count>([&](auto index) {
      constexpr int kIndex = decltype(index)::value;
      constexpr Piece kPiece = quad_pieces(kLayout.element, kStep).piece[kIndex];
      const Bits moved = shift_up<kPiece.shift>(words[kPiece.word]);
      quads = kIndex == 0 ? moved : (moved & kPiece.mask) | (quads & ~kPiece.mask);
    });
    return quads;
  }

  static void load_scales(const u8* tile, int row, const float* row_scales,
                          Floats (&scales)[kSteps]) {
    static_for<kSteps>([&](auto step) {
      constexpr int kStep = decltype(step)::value;
      scales[kStep] = load<Floats>(row_scales + row);
      if constexpr (kLayout.has_block_scales()) {
        constexpr int kStart = kLayout.block_scale_offset(0);
        const Bits bytes = load_every_other<kStep / 4>(tile + kStart + i64{kSteps} * row);
        scales[kStep] *= decode_byte<e4m3(), kStep % 4>(bytes);
      }
    });
  }

  __attribute__((flatten)) static void decode(const u8* tile, const float* row_scales,
                                              float* block) {
    for (int row = 0; row < kTileRows; row += kLanes) {
      Floats scales[kSteps];
      load_scales(tile, row, row_scales, scales);
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        Bits words[kBits];
        load_chunks(tile, kTileRows * quarter + row, words);
        constexpr i64 kQuarterStride = i64{depth_in_step(1, 0)} * kBlockRows;
        float* const out = block + quarter * kQuarterStride + row;
        static_for<kSteps>([&](auto step) {
          constexpr int kStep = decltype(step)::value;
          const Bits quads = gather_quads<kStep>(words);
          static_for<4>([&](auto byte) {
            constexpr int kByte = decltype(byte)::value;
            constexpr i64 kDepth = kStep * kStepDepth + depth_in_step(0, kByte);
            store(out + kDepth * kBlockRows,
                  decode_byte<kLayout.element, kByte>(quads) * scales[kStep]);
          });
        });
      }
    }
  }
};

template <std::size_t kFormat>
constexpr Layout kLayoutOf = kFormats[kFormat].layout;

template <std::size_t... kFormat>
auto decoder_of(std::size_t format, std::index_sequence<kFormat...>) {
  static constexpr void (*kDecoders[])(const u8*, const float*, float*) = {
      &TileDecoder<kLayoutOf<kFormat>>::decode...};
  return kDecoders[format];
}

void decode(std::size_t format, const u8* tile, const float* row_scales, float* block) {
  decoder_of(format, std::make_index_sequence<kFormats.size()>{})(tile, row_scales, block);
}

// Two vectors of rows by kTokens tokens, in registers.
template <int kTokens>
__attribute__((flatten)) void multiply_patch(const float* block, const float* x, float* sums) {
  // With few tokens, several chains along K hide the latency of an addition.
  constexpr int kChains = kTokens == 1 ? 4 : (kTokens == 2 ? 2 : 1);
  Floats partial[kChains][kTokens][2] = {};
  for (i64 first = 0; first < kTileDepth; first += kChains) {
    static_for<kChains>([&](auto chain) {
      const i64 k = first + chain.value;
      const Floats low = load<Floats>(block + k * kBlockRows);
      const Floats high = load<Floats>(block + k * kBlockRows + kLanes);
      static_for<kTokens>([&](auto token) {
        const float value = x[i64{token.value} * kTileDepth + k];
        partial[chain.value][token.value][0] += low * value;
        partial[chain.value][token.value][1] += high * value;
      });
    });
  }
  static_for<2 * kTokens>([&](auto index) {
    float* const to = sums + index.value / 2 * kBlockRows + index.value % 2 * kLanes;
    Floats sum = load<Floats>(to);
    static_for<kChains>(
        [&](auto chain) { sum += partial[chain.value][index.value / 2][index.value % 2]; });
    store(to, sum);
  });
}

template <int kTokens = kTokensAtOnce>
void multiply(const float* block, const float* x, int tokens, float* sums) {
  for (; tokens >= kTokens; tokens -= kTokens) {
    for (int row = 0; row < kBlockRows; row += 2 * kLanes) {
      multiply_patch<kTokens>(block + row, x, sums + row);
    }
    x += i64{kTokens} * kTileDepth;
    sums += i64{kTokens} * kBlockRows;
  }
  if constexpr (kTokens > 1) multiply<kTokens - 1>(block, x, tokens, sums);
}

}  // namespace

#if defined(FPX_AVX512)
const BlockKernels kAvx512Kernels{"avx512", decode, multiply<>};
#elif defined(FPX_AVX2)
const BlockKernels kAvx2Kernels{"avx2", decode, multiply<>};
#else
const BlockKernels kPortableKernels{"portable", decode, multiply<>};
#endif

}  // namespace fpx::cpu
