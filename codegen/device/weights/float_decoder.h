// Decodes the codes of any format to float32, for the kernels that multiply no matrices.
#pragma once

#include "codegen/device/weights/table_decoder.h"
#include "codegen/device/weights/unpack.h"

namespace fpx {

// Byte kByte of a quad. GPUs multiply float32 subnormals at full speed.
template <class Spec, int kByte>
FPX_INLINE float decode_byte(u32 quad) {
  constexpr Element kElement = Spec::layout().element;
  if constexpr (kElement.is_table()) return table_float<kElement.table, kByte>(quad);
  const u32 byte = quad >> (8 * kByte) & byte_mask(kElement);
  if (kElement.is_integer()) return decode_code(kElement, byte ^ kElement.integer_bias());
  const int position = 23 - kElement.mantissa_bits;
  const int on_top = static_cast<int>(quad << (24 - 8 * kByte));
  const u32 placed = static_cast<u32>(on_top >> (24 + magnitude_shift(kElement) - position)) &
                     (0x80000000U | kElement.magnitude_mask() << position);
  const float value = as_float(placed) * power_of_two(127 - kElement.bias());
  return kElement.has_nan() ? with_specials(kElement, byte, value) : value;
}

template <int kStep, class Spec>
FPX_INLINE Scaling scaling_of(const GroupParams<Spec, 1>& params, float row_scale) {
  Scaling scaling{Spec::layout().zero_kind, row_scale};
  if constexpr (Spec::layout().has_groups()) scaling.block_scale = params.template scale<kStep>(0);
  if constexpr (Spec::layout().zero_kind != ZeroKind::none) {
    scaling.zero = params.template zero<kStep>(0);
  }
  return scaling;
}

}  // namespace fpx
