// The 4-bit codes that index a table of values. Shared by the host and the kernels.
#pragma once

#include "codegen/device/common/prelude.h"

namespace fpx {

enum class Table : u8 { none, nf4, fp4_bnb, iq4 };

constexpr int kTableSize = 16;

struct TableValues {
  float of[kTableSize];
};

FPX_INLINE constexpr TableValues values_of(Table table) {
  if (table == Table::nf4) {
    return {{-1.0F, -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F,
             -0.091050036F, 0.0F, 0.0795803F, 0.1609302F, 0.2461123F, 0.33791524F, 0.44070983F,
             0.562617F, 0.72295684F, 1.0F}};
  }
  if (table == Table::fp4_bnb) {
    return {{0.0F, 0.0052083335F, 0.6666667F, 1.0F, 0.33333334F, 0.5F, 0.16666667F, 0.25F, 0.0F,
             -0.0052083335F, -0.6666667F, -1.0F, -0.33333334F, -0.5F, -0.16666667F, -0.25F}};
  }
  return {{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
}

// Whether float16 and bfloat16 hold every value.
FPX_INLINE constexpr bool is_exact_in_16_bits(Table table) {
  return table == Table::none || table == Table::iq4;
}

// With constant indices only, so that a GPU needs no memory for the table.
FPX_INLINE float table_value(Table table, u32 code) {
  const TableValues values = values_of(table);
  float value = 0;
  FPX_UNROLL
  for (u32 i = 0; i < kTableSize; ++i) value = code % kTableSize == i ? values.of[i] : value;
  return value;
}

FPX_INLINE constexpr float highest_value(Table table, float sign = 1) {
  float highest = 0;
  for (const float value : values_of(table).of) highest = larger(highest, sign * value);
  return highest;
}

// Ties go to the lower code.
FPX_INLINE u32 nearest_code(Table table, float value) {
  const TableValues values = values_of(table);
  const float inside = larger(smaller(value, highest_value(table)), -highest_value(table, -1));
  u32 code = 0;
  float nearest = values.of[0];
  FPX_UNROLL
  for (u32 i = 1; i < kTableSize; ++i) {
    const float middle = (nearest + values.of[i]) / 2;
    const bool is_nearer =
        values.of[i] > nearest ? inside > middle : values.of[i] < nearest && inside < middle;
    code = is_nearer ? i : code;
    nearest = is_nearer ? values.of[i] : nearest;
  }
  return code;
}

}  // namespace fpx
