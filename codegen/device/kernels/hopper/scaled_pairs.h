// With a large M, it is cheaper to scale a group's weights than its accumulators. The warpgroup
// kernel then rounds the scaled weights to the dtype once, as the dequantize kernel does.
#pragma once

#include "codegen/device/arch/nvidia/hopper.h"
#include "codegen/device/weights/unpacked_tile.h"

namespace fpx {

template <class Spec>
struct ScaledPairs {
  using Value = typename Spec::Value;
  static constexpr int kRebias = -decoded_exponent<Spec>();
  static constexpr bool kHasOffset = Spec::layout().zero_kind == ZeroKind::offset;
  // Wider codes have scales that float16 holds badly, and infinity times 0 would be NaN.
  static constexpr bool kStaysPacked =
      !kHasOffset && Spec::layout().element.encoding != Encoding::ieee &&
      (kSame<Value, BFloat16> ||
       (Spec::layout().element.bits() <= 4 && !Spec::layout().element.is_table()));
  static constexpr bool kHasPowers = Spec::layout().block_scale == ScaleType::e8m0;
  // Whether the dtype holds a group's scale times a power of two.
  static constexpr bool kHoldsScales =
      kStaysPacked &&
      (kHasPowers || (Spec::layout().block_scale == ScaleType::float16 && kSame<Value, Float16>));

  // Returns the part of a row's scale that keeps its weights in the dtype's range, and leaves the
  // rest for the epilogue. A float16 scale needs to give way only to a 4-bit code.
  FPX_INLINE static float take_part(float& row_scale) {
    const float whole = row_scale;
    if constexpr (!kHoldsScales) return row_scale = 1, whole;
    const int exponent = int(as_bits(whole) >> 23 & 0xFF) - 127;
    const int taken = smaller(larger(exponent, kHasPowers ? -126 : -4), kHasPowers ? 126 : 0);
    row_scale *= power_of_two(-taken);
    return power_of_two(taken);
  }

  template <int kStep>
  FPX_INLINE static void scale(u32 (&pairs)[2], const UnpackedTile<Spec>& weights, int row,
                               float part) {
    const float scale = weights.params.template scale<kStep>(row) * part;
    if constexpr (kStaysPacked) {
      // The scale is the sum of two 16-bit parts, where one does not hold it.
      const u32 high = round_to_pair<Value>(scale, scale);
      const float rest = scale - to_float(Value{u16(high)});
      const u32 low = round_to_pair<Value>(rest, rest);
      FPX_UNROLL
      for (u32& pair : pairs) {
        const u32 values = times_power_of_two<Value, kRebias>(pair);
        pair = kHoldsScales
                   ? multiply_pairs<Value>(values, high)
                   : multiply_add_pairs<Value>(values, high, multiply_pairs<Value>(values, low));
      }
    } else {
      float offset = 0;
      if constexpr (kHasOffset) offset = weights.params.template zero<kStep>(row) * part;
      const float raised = scale * power_of_two(kRebias);
      FPX_UNROLL
      for (u32& pair : pairs) {
        pair = round_to_pair<Value>(to_float(Value{u16(pair)}) * raised + offset,
                                    to_float(Value{u16(pair >> 16)}) * raised + offset);
      }
    }
  }
};

}  // namespace fpx
