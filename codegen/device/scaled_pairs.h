// Sums that are in flight cannot take a group's scale. The warpgroup kernel gives its weights all
// their scales instead, and rounds them to the dtype, as the dequantize kernel does.
#pragma once

#include "hopper.h"
#include "lane_tile.h"

namespace fpx {

template <class Spec, int kStep>
FPX_INLINE void scale_row(u32 (&pairs)[2], const UnpackedTile<Spec>& weights, int row,
                          float row_scale) {
  using Value = typename Spec::Value;
  constexpr int kRaise = -decoded_exponent<Spec>();
  constexpr bool kHasOffset = Spec::layout().shift == Shift::offset;
  // Wider codes have scales that float16 holds badly, and infinity times 0 would be NaN.
  constexpr bool kStaysPacked = !kHasOffset && Spec::layout().element.encoding != Encoding::ieee &&
                                (kSame<Value, BFloat16> || Spec::layout().element.bits() <= 4);
  const float scale = weights.terms.template scale<kStep>(row) * row_scale;
  if constexpr (kStaysPacked) {
    // The scale is the sum of two 16-bit parts.
    const u32 high = round_to_pair<Value>(scale, scale);
    const float rest = scale - to_float(Value{u16(high)});
    const u32 low = round_to_pair<Value>(rest, rest);
    FPX_UNROLL
    for (u32& pair : pairs) {
      const u32 values = times_power_of_two<Value, kRaise>(pair);
      pair = multiply_add_pairs<Value>(values, high, multiply_pairs<Value>(values, low));
    }
  } else {
    float offset = 0;
    if constexpr (kHasOffset) offset = weights.terms.template shift<kStep>(row) * row_scale;
    const float raised = scale * power_of_two(kRaise);
    FPX_UNROLL
    for (u32& pair : pairs) {
      pair = round_to_pair<Value>(to_float(Value{u16(pair)}) * raised + offset,
                                  to_float(Value{u16(pair >> 16)}) * raised + offset);
    }
  }
}

}  // namespace fpx
