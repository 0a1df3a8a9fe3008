// Adds up each token's products, times their routing weights, in the order of the slots.
#pragma once

#include "codegen/device/common/items.h"
#include "codegen/device/common/layout.h"
#include "codegen/device/common/routing.h"

namespace fpx {

template <class Spec, class Weight>
FPX_INLINE void sum_item(const SumArguments& args, i64 token, int row) {
  using Value = typename Spec::Value;
  using Values = Items<Value, Spec::kThreadItems>;
  constexpr int kBatch = 8;  // the slots whose loads are in flight together
  const int slots = static_cast<int>(args.slots);
  float sums[Spec::kThreadItems] = {};
  for (int first = 0; first < slots; first += kBatch) {
    Values products[kBatch];
    Weight weights[kBatch];
    i64 numbers[kBatch];
    FPX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const i64 pair = token * slots + smaller(first + i, slots - 1);
      products[i] = *reinterpret_cast<const Values*>(static_cast<const Value*>(args.products) +
                                                     pair * Spec::kN + row);
      weights[i] = static_cast<const Weight*>(args.weights)[pair];
      numbers[i] = args.index[pair];
    }
    FPX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const bool adds =
          first + i < slots && expert_or_none(numbers[i], args.experts) < args.experts;
      FPX_UNROLL
      for (int j = 0; j < Spec::kThreadItems; ++j) {
        const float sum = sums[j] + to_float(weights[i]) * to_float(products[i].of[j]);
        sums[j] = adds ? sum : sums[j];
      }
    }
  }
  Values outputs;
  FPX_UNROLL
  for (int j = 0; j < Spec::kThreadItems; ++j) outputs.of[j] = round_to<Value>(sums[j]);
  *reinterpret_cast<Values*>(static_cast<Value*>(args.out) + token * Spec::kN + row) = outputs;
}

template <class Spec>
FPX_INLINE void sum_slots(const SumArguments& args) {
  constexpr int kRowItems = Spec::kN / Spec::kThreadItems;
  pdl_wait();
  pdl_trigger();
  for_each_item<Spec>(0, args.tokens * kRowItems, [&](i64 item) {
    const int row = item % kRowItems * Spec::kThreadItems;
    if (args.has_float32_weights != 0) {
      sum_item<Spec, float>(args, item / kRowItems, row);
    } else {
      sum_item<Spec, typename Spec::Value>(args, item / kRowItems, row);
    }
  });
}

}  // namespace fpx
