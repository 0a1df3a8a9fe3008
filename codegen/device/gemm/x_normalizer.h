// Normalizes the activations of the small-M kernel on their way to shared memory, which spares a
// decoding step the norm's own launch. Every block finds its tokens' moments anew, while its first
// weights arrive, so this pays only for a token or two.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/common/items.h"
#include "codegen/device/gemm/block_reduce.h"
#include "codegen/device/gemm/x_layout.h"

namespace fpx {

template <class Spec>
struct XNormalizer {
  using Value = typename Spec::Value;
  using Vector = Items<Value, kVectorK>;
  static constexpr int kVectors = Spec::kK / kVectorK;
  static constexpr int kThreadVectors = ceil_div(kVectors, +Spec::kThreads);
  static constexpr int kTokenLanes = kTileK / kVectorK;  // that load one token's K tile

  const InputNorm& norm;
  float center = 0, factor = 0;  // of this lane's token
  Vector operands[larger(+Spec::kNormSteps, 1)];

  FPX_INLINE explicit XNormalizer(const InputNorm& given) : norm(given) {}

  template <class Term>
  FPX_INLINE static float mean(const Vector* token, Term term) {
    float total = 0;
    _Pragma("unroll 4") for (int i = 0; i < kThreadVectors; ++i) {
      const int index = i * Spec::kThreads + thread_index();
      const Vector values = token[smaller(index, kVectors - 1)];
      float sum = 0;
      FPX_UNROLL
      for (const Value value : values.of) sum += term(to_float(value));
      total += index < kVectors ? sum : 0;
    }
    return sum_block<Spec::kThreads>(total) * (1.F / Spec::kK);
  }

  // `x` is the block's first token. Every thread of the block must call this.
  FPX_INLINE void find_moments(const u8* x, i64 stride, int last_token, int lane) {
    _Pragma("unroll 1") for (int token = 0; token <= last_token; ++token) {
      const auto* const values = reinterpret_cast<const Vector*>(x + 2 * token * stride);
      float middle = 0;
      if constexpr (Spec::kNorm == NormKind::layer) {
        middle = mean(values, [](float value) FPX_LAMBDA { return value; });
      }
      const float variance =
          mean(values, [&](float value) FPX_LAMBDA { return (value - middle) * (value - middle); });
      if (token > lane / kTokenLanes) continue;
      center = middle;
      factor = reciprocal_root(variance + as_float(u32(norm.epsilon_bits)));
    }
  }

  FPX_INLINE void load(int first_k) {
    FPX_UNROLL
    for (int i = 0; i < Spec::kNormSteps; ++i) {
      const u32 vector = smaller(first_k / kVectorK, kVectors - 1);
      operands[i] = static_cast<const Vector*>(norm.operands[i])[vector];
    }
  }

  FPX_INLINE void apply(Words<4>& words) const {
    Vector values = __builtin_bit_cast(Vector, words);
    FPX_UNROLL
    for (int k = 0; k < kVectorK; ++k) {
      float value = to_float(values.of[k]);
      if constexpr (Spec::kNorm == NormKind::layer) value -= center;
      value *= factor;
      static_for<Spec::kNormSteps>([&](auto index) {
        constexpr int kStep = decltype(index)::value;
        constexpr NormStep kKind = Spec::step(kStep);
        value = apply_step(kKind, value, to_float(operands[kStep].of[k]));
      });
      values.of[k] = round_to<Value>(value);
    }
    words = __builtin_bit_cast(Words<4>, values);
  }
};

}  // namespace fpx
