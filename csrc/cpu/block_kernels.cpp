#include "csrc/cpu/block_kernels.h"

#include <algorithm>
#include <utility>

#include "codegen/format.h"
#include "csrc/cpu/tile_decoder.h"

#if defined(FPX_AVX512) || defined(FPX_AVX2)
#define FPX_WIDENS_FLOAT16
#include "csrc/cpu/packed_dot.h"
#endif

namespace fpx::cpu {
namespace {

// As many as the registers hold.
constexpr int kTokensAtOnce = std::min(kLanes / 2 + 2, 8);

// TileScaling holds what sets an unsigned integer or a table apart from the others of its width.
constexpr Element shared_by(Element element) {
  if (element.is_float()) return element;
  return {0, element.mantissa_bits, element.is_table() ? Encoding::table : Encoding::integer};
}

template <Element kElement>
constexpr ElementKernels kernels_of() {
  ElementKernels kernels{&TileDecoder<kElement>::decode, nullptr, nullptr};
#ifdef FPX_WIDENS_FLOAT16
  if constexpr (kElement.is_table()) {
    kernels.one_group_dot = kernels.grouped_dot = &TileDecoder<kElement>::table_dot;
  } else if constexpr (kElement.exponent_bits <= 4 || kElement.encoding == Encoding::ieee) {
    // Any other fifth exponent bit would reach float16's inf and NaN.
    kernels.one_group_dot = &PackedDot<kElement, false>::run;
    // The standard block formats, and few others, to keep the build short.
    if constexpr (kElement.is_integer() ||
                  (kElement.bits() % 2 == 0 && kElement.exponent_bits != 1)) {
      kernels.grouped_dot = &PackedDot<kElement, true>::run;
    }
  }
#endif
  return kernels;
}

constexpr auto kElementKernels = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
  struct Table {
    ElementKernels of[kElements.size()];
  };
  return Table{{kernels_of<shared_by(kElements[kIndex].element)>()...}};
}(std::make_index_sequence<kElements.size()>{});

// Two vectors of rows by kTokens tokens, in registers.
template <int kTokens>
__attribute__((flatten)) void multiply_patch(const float* block, const float* x, float* sums) {
  // With few tokens, several chains along K hide the latency of an addition.
  constexpr int kChains = std::max(4 / kTokens, 1);
  Floats partial[kChains][kTokens][2] = {};
  for (i64 first = 0; first < kTileK; first += kChains) {
    static_for<kChains>([&](auto chain) {
      const i64 k = first + chain.value;
      const auto low = load<Floats>(block + k * kBlockN);
      const auto high = load<Floats>(block + k * kBlockN + kLanes);
      static_for<kTokens>([&](auto token) {
        const float value = x[i64{token.value} * kTileK + k];
        partial[chain.value][token.value][0] += low * value;
        partial[chain.value][token.value][1] += high * value;
      });
    });
  }
  static_for<2 * kTokens>([&](auto index) {
    float* const to = sums + index.value / 2 * kBlockN + index.value % 2 * kLanes;
    auto sum = load<Floats>(to);
    static_for<kChains>(
        [&](auto chain) { sum += partial[chain.value][index.value / 2][index.value % 2]; });
    store(to, sum);
  });
}

template <int kTokens = kTokensAtOnce>
void multiply(const float* block, const float* x, int tokens, float* sums) {
  for (; tokens >= kTokens; tokens -= kTokens) {
    for (int row = 0; row < kBlockN; row += 2 * kLanes) {
      multiply_patch<kTokens>(block + row, x, sums + row);
    }
    x += i64{kTokens} * kTileK;
    sums += i64{kTokens} * kBlockN;
  }
  if constexpr (kTokens > 1) multiply<kTokens - 1>(block, x, tokens, sums);
}

}  // namespace

#ifdef FPX_AVX512
const BlockKernels kAvx512Kernels{"avx512", kElementKernels.of, multiply<>};
#elif defined(FPX_AVX2)
const BlockKernels kAvx2Kernels{"avx2", kElementKernels.of, multiply<>};
#else
const BlockKernels kPortableKernels{"portable", kElementKernels.of, multiply<>};
#endif

}  // namespace fpx::cpu
