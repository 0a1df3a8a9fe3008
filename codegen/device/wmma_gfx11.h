// The matrix unit of RDNA3 and RDNA3.5: WMMA 16x16x16 in wave32.
//
// Tokens are operand A and weights operand B, so a lane's accumulators all belong to the row that
// it decodes. The instruction wants both half-waves to hold the same operands.
#pragma once

#include "amd.h"
#include "layout.h"

namespace fpx {

struct Matrix {
  static constexpr int kLanes = 32;
  static constexpr int kTokens = 16;
  static constexpr int kLaneRows = 1;      // adjacent rows of a tile that one lane decodes
  static constexpr int kLaneQuarters = 4;  // and adjacent quarters of each
  static constexpr int kSums = 8;

  using Sums = float __attribute__((ext_vector_type(8)));
  using Operand = u32 __attribute__((ext_vector_type(8)));

  FPX_INLINE static int first_row(int lane) { return lane % 16; }
  FPX_INLINE static int first_quarter(int) { return 0; }
  FPX_INLINE static int sum_row(int lane, int) { return lane % 16; }
  FPX_INLINE static int sum_token(int lane, int sum) { return 2 * sum + lane / 16; }
  FPX_INLINE static int operand_token(int lane) { return lane % 16; }

  // `step` is the 32 bytes of operand_token(lane) in LDS.
  FPX_INLINE static Operand load_tokens(const u8* step, int) {
    struct {
      Words<4> low, high;
    } const halves{*reinterpret_cast<const Words<4>*>(step),
                   *reinterpret_cast<const Words<4>*>(step + 16)};
    return __builtin_bit_cast(Operand, halves);
  }

  template <class T>
  FPX_INLINE static void multiply(const u32 (&pairs)[kLaneRows][kLaneQuarters][2],
                                  const Operand& tokens, Sums& sums) {
    const auto& row = pairs[0];
    const Operand weights{row[0][0], row[1][0], row[2][0], row[3][0],
                          row[0][1], row[1][1], row[2][1], row[3][1]};
    if constexpr (kSame<T, Float16>) {
      using Halves = _Float16 __attribute__((ext_vector_type(16)));
      sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(__builtin_bit_cast(Halves, tokens),
                                                        __builtin_bit_cast(Halves, weights), sums);
    } else {
      using Shorts = short __attribute__((ext_vector_type(16)));
      sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(__builtin_bit_cast(Shorts, tokens),
                                                         __builtin_bit_cast(Shorts, weights), sums);
    }
  }
};

}  // namespace fpx
