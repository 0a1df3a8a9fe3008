// An epilogue as a kernel of its own, after the vendor's GEMM. After an unscaled 8-bit GEMM it also
// applies the scales and the bias, and it may round its result for the next linear.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/common/epilogues.h"
#include "codegen/device/common/items.h"
#include "codegen/device/gemm/token_rounder.h"

namespace fpx {

FPX_INLINE float to_float(int sum) { return static_cast<float>(sum); }

template <class Spec>
struct EpilogueKernel {
  using Value = typename Spec::Value;
  static constexpr int kItems = Spec::kThreadItems;
  static constexpr int kOperands = Spec::Epilogue::kOperands;

  template <class T>
  FPX_INLINE static Items<T, kItems> load(const void* values, i64 index) {
    return *reinterpret_cast<const Items<T, kItems>*>(static_cast<const T*>(values) + index);
  }

  FPX_INLINE static void load_operand(const EpilogueArguments& args, int operand, i64 token,
                                      int row, float (&acc)[kItems][kOperands]) {
    const auto products =
        load<typename Spec::Product>(args.operands[operand], token * args.operand_stride + row);
    FPX_UNROLL
    for (int j = 0; j < kItems; ++j) acc[j][operand] = to_float(products.of[j]);
    if constexpr (Spec::kAppliesScales) {
      const auto scales = load<float>(args.scales, operand * Spec::kN + row);
      const auto biases = load<Value>(args.biases, operand * Spec::kN + row);
      const float token_scale = args.fused.x_scales[token];
      FPX_UNROLL
      for (int j = 0; j < kItems; ++j) {
        const float sum = acc[j][operand] * power_of_two(-Spec::kProductExponent);
        acc[j][operand] = sum * token_scale * scales.of[j] + to_float(biases.of[j]);
      }
    }
  }

  FPX_INLINE static void finish(const EpilogueArguments& args, i64 token, int row) {
    float acc[kItems][kOperands];
    FPX_UNROLL
    for (int i = 0; i < kOperands; ++i) load_operand(args, i, token, row, acc);
    Items<Value, kItems> gate, residual, outputs;
    if constexpr (Spec::kHasGate) gate = load<Value>(args.fused.gates<Value>(token), row);
    if constexpr (Spec::kHasResidual) {
      residual = load<Value>(args.fused.residuals<Value>(token), row);
    }
    FPX_UNROLL
    for (int j = 0; j < kItems; ++j) {
      outputs.of[j] = round_to<Value>(combine<Spec::kHasGate, Spec::kHasResidual>(
          Spec::Epilogue::apply(acc[j]), gate.of[j], residual.of[j]));
    }
    Value* const to = static_cast<Value*>(args.out) + token * args.out_stride + row;
    *reinterpret_cast<Items<Value, kItems>*>(to) = outputs;
  }

  FPX_INLINE static void finish_and_round(const EpilogueArguments& args, i64 token) {
    using Rounder = TokenRounder<Spec>;
    float values[Rounder::kRuns][kStepK];
    FPX_UNROLL
    for (int first = 0; first < Rounder::kRuns * kStepK; first += kItems) {
      const int row = Rounder::held_k(first / kStepK) + first % kStepK;
      float acc[kItems][kOperands];
      FPX_UNROLL
      for (int i = 0; i < kOperands; ++i) load_operand(args, i, token, row, acc);
      FPX_UNROLL
      for (int j = 0; j < kItems; ++j) {
        values[first / kStepK][first % kStepK + j] = Spec::Epilogue::apply(acc[j]);
      }
    }
    Rounder::round(values, static_cast<u8*>(args.out) + token * args.out_stride,
                   args.out_scales + token);
  }
};

template <class Spec>
FPX_INLINE void epilogue(const EpilogueArguments& args) {
  if constexpr (Spec::kRounds) {
    for (i64 token = block_x(); token < args.size_m; token += block_count()) {
      EpilogueKernel<Spec>::finish_and_round(args, token);
    }
  } else {
    constexpr int kRowItems = Spec::kN / Spec::kThreadItems;
    for_each_item<Spec>(0, args.size_m * kRowItems, [&](i64 item) {
      EpilogueKernel<Spec>::finish(args, item / kRowItems, item % kRowItems * Spec::kThreadItems);
    });
  }
}

}  // namespace fpx
