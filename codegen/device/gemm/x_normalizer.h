// Normalizes one token into shared memory for the small-M kernel, which spares a decoding step the
// norm's own launch. Every block repeats this while its first weights arrive.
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
  // Where registers allow it, the operands are on their way during the reduction.
  static constexpr bool kHoldsOperands = kThreadVectors * Spec::kNormSteps <= 4;

  const InputNorm& norm;
  const Vector* token;

  // Spare threads repeat the last vector.
  template <class Body>
  FPX_INLINE void for_each_vector(Body body) const {
    _Pragma("unroll 4") for (int i = 0; i < kThreadVectors; ++i) {
      const int index = i * Spec::kThreads + thread_index();
      const bool is_own = kVectors % Spec::kThreads == 0 || index < kVectors;
      body(i, is_own ? index : kVectors - 1, is_own);
    }
  }

  template <class Term>
  FPX_INLINE float mean(Term term) const {
    float total = 0;
    for_each_vector([&](int, int index, bool is_own) FPX_LAMBDA {
      const Vector values = token[index];
      float sum = 0;
      FPX_UNROLL
      for (const Value value : values.of) sum += term(to_float(value));
      total += is_own ? sum : 0;
    });
    return sum_block<Spec::kThreads>(total) * (1.F / Spec::kK);
  }

  FPX_INLINE const Vector* operands(int step) const {
    return static_cast<const Vector*>(norm.operands[step]);
  }

  FPX_INLINE void prefetch_operands() const {
    FPX_UNROLL
    for (int i = 0; i < Spec::kNormSteps; ++i) {
      prefetch_to_l2(static_cast<const u8*>(norm.operands[i]), sizeof(Value) * Spec::kK);
    }
  }

  // Every thread of the block must call this.
  FPX_INLINE void write(u8* shared) const {
    Vector held[kThreadVectors][larger(+Spec::kNormSteps, 1)];
    if constexpr (kHoldsOperands) {
      for_each_vector([&](int i, int index, bool) FPX_LAMBDA {
        FPX_UNROLL
        for (int step = 0; step < Spec::kNormSteps; ++step) held[i][step] = operands(step)[index];
      });
    }
    float center = 0;
    if constexpr (Spec::kNorm == NormKind::layer) {
      center = mean([](float value) FPX_LAMBDA { return value; });
    }
    const float variance =
        mean([&](float value) FPX_LAMBDA { return (value - center) * (value - center); });
    const float factor = reciprocal_root(variance + as_float(u32(norm.epsilon_bits)));
    for_each_vector([&](int i, int index, bool is_own) FPX_LAMBDA {
      Vector vector = token[index];
      float values[kVectorK];
      FPX_UNROLL
      for (int k = 0; k < kVectorK; ++k) values[k] = (to_float(vector.of[k]) - center) * factor;
      static_for<Spec::kNormSteps>([&](auto step) {
        constexpr int kIndex = decltype(step)::value;
        constexpr NormStep kStep = Spec::step(kIndex);
        const Vector operand = kHoldsOperands ? held[i][kIndex] : operands(kIndex)[index];
        FPX_UNROLL
        for (int k = 0; k < kVectorK; ++k)
          values[k] = apply_step(kStep, values[k], to_float(operand.of[k]));
      });
      FPX_UNROLL
      for (int k = 0; k < kVectorK; ++k) vector.of[k] = round_to<Value>(values[k]);
      if (is_own) reinterpret_cast<Vector*>(shared)[index] = vector;
    });
    sync_block();
  }
};

}  // namespace fpx
