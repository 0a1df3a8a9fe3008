// Rounds tokens to 8-bit activations, on any GPU. It joins a token's parts as it reads them, and
// may normalize and modulate the token first.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/common/items.h"
#include "codegen/device/gemm/token_rounder.h"

namespace fpx {

template <class Spec>
struct RoundTokens {
  using Value = typename Spec::Value;
  using Rounder = TokenRounder<Spec>;
  using Token = float[Rounder::kRuns][kStepK];
  static constexpr int kItems = 16 / sizeof(Value);

  const RoundTokensArguments& args;
  i64 token;

  FPX_INLINE static void load_run(const Value* from, float (&values)[kStepK]) {
    FPX_UNROLL
    for (int first = 0; first < kStepK; first += kItems) {
      const auto items = *reinterpret_cast<const Items<Value, kItems>*>(from + first);
      FPX_UNROLL
      for (int i = 0; i < kItems; ++i) values[first + i] = to_float(items.of[i]);
    }
  }

  FPX_INLINE const Value* address(int k) const {
    const Value* from = nullptr;
    static_for<Spec::kParts>([&](auto index) {
      constexpr int kPart = decltype(index)::value;
      constexpr int kStart = Spec::start(kPart);
      if (kPart > 0 && k < kStart) return;
      const TokenPart& part = args.parts[kPart];
      from = static_cast<const Value*>(part.values) + token * part.stride + (k - kStart);
    });
    return from;
  }

  template <class Term>
  FPX_INLINE static float mean(const Token& values, Term term) {
    float total = 0;
    FPX_UNROLL
    for (int run = 0; run < Rounder::kRuns; ++run) {
      float sum = 0;
      FPX_UNROLL
      for (const float value : values[run]) sum += term(value);
      total += Rounder::first_k(run) < Spec::kN ? sum : 0;
    }
    return sum_block<Spec::kThreads>(total) * (1.F / Spec::kN);
  }

  FPX_INLINE void normalize(Token& values) const {
    float center = 0;
    if constexpr (Spec::kNorm == NormKind::layer) {
      center = mean(values, [](float value) FPX_LAMBDA { return value; });
    }
    const float variance =
        mean(values, [&](float value) FPX_LAMBDA { return (value - center) * (value - center); });
    const float factor = reciprocal_root(variance + as_float(u32(args.epsilon_bits)));
    FPX_UNROLL
    for (int run = 0; run < Rounder::kRuns; ++run) {
      FPX_UNROLL
      for (float& value : values[run]) value = (value - center) * factor;
      apply_steps(Rounder::held_k(run), values[run]);
      if (Spec::kKeepsValues && Rounder::first_k(run) < Spec::kN) keep(run, values[run]);
    }
  }

  FPX_INLINE void apply_steps(int k, float (&values)[kStepK]) const {
    static_for<Spec::kNormSteps>([&](auto index) {
      constexpr NormStep kStep = Spec::step(decltype(index)::value);
      float operands[kStepK];
      load_run(args.operands[decltype(index)::value].template row<Value>(token) + k, operands);
      FPX_UNROLL
      for (int i = 0; i < kStepK; ++i) values[i] = apply_step(kStep, values[i], operands[i]);
    });
  }

  FPX_INLINE void keep(int run, const float (&values)[kStepK]) const {
    Value* const to = static_cast<Value*>(args.values) + token * Spec::kN + Rounder::first_k(run);
    FPX_UNROLL
    for (int first = 0; first < kStepK; first += kItems) {
      Items<Value, kItems> items;
      FPX_UNROLL
      for (int i = 0; i < kItems; ++i) items.of[i] = round_to<Value>(values[first + i]);
      *reinterpret_cast<Items<Value, kItems>*>(to + first) = items;
    }
  }

  FPX_INLINE void run() const {
    Token values;
    FPX_UNROLL
    for (int run = 0; run < Rounder::kRuns; ++run)
      load_run(address(Rounder::held_k(run)), values[run]);
    if constexpr (Spec::kNorm != NormKind::none) normalize(values);
    Rounder::round(values, args.codes + token * Spec::kN, args.scales + token);
  }
};

template <class Spec>
FPX_INLINE void round_tokens(const RoundTokensArguments& args) {
  pdl_wait();
  pdl_trigger();
  for (i64 token = block_x(); token < args.size_m; token += block_count()) {
    RoundTokens<Spec>{args, token}.run();
  }
}

}  // namespace fpx
