// Rounds tokens to 8-bit activations, on any GPU. It joins a token's parts as it reads them.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/common/items.h"
#include "codegen/device/gemm/token_rounder.h"

namespace fpx {

template <class Spec>
FPX_INLINE void round_tokens(const RoundTokensArguments& args) {
  using Value = typename Spec::Value;
  constexpr int kItems = 16 / sizeof(Value);
  pdl_wait();
  pdl_trigger();
  for (i64 token = block_x(); token < args.size_m; token += block_count()) {
    const auto load = [&](int k, float (&values)[kStepK]) FPX_LAMBDA {
      const Value* from = nullptr;
      static_for<Spec::kParts>([&](auto index) {
        constexpr int kPart = decltype(index)::value;
        constexpr int kStart = Spec::start(kPart);
        if (kPart > 0 && k < kStart) return;
        const TokenPart& part = args.parts[kPart];
        from = static_cast<const Value*>(part.values) + token * part.stride + (k - kStart);
      });
      FPX_UNROLL
      for (int first = 0; first < kStepK; first += kItems) {
        const auto items = *reinterpret_cast<const Items<Value, kItems>*>(from + first);
        FPX_UNROLL
        for (int i = 0; i < kItems; ++i) values[first + i] = to_float(items.of[i]);
      }
    };
    TokenRounder<Spec>::round(load, args.codes + token * Spec::kN, args.scales + token);
  }
}

}  // namespace fpx
