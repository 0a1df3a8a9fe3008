// The matrix instructions: D[m, n] = C[m, n] + the sum over k of A[m, k] B[k, n].
//
// In all of them a lane holds row m = lane % 16 of A, and column n = lane % 16 of B, C and D. AMD
// does not document the order of the additions, so the emulator rounds the exact sum once.
#include <cstring>

#include "builtins.h"
#include "inputs.h"

using namespace lanes;

namespace {

constexpr int kSide = 16;

// Each layout maps a lane's group, lane / 16, and a slot of its vector to k, and to D's row.
struct WmmaGfx11 {
  static constexpr Feature kFeature = kWmmaGfx11;
  static constexpr int kDepth = 16;
  static int k(int, int slot) { return slot; }
  static int m(int group, int slot) { return 2 * slot + group; }
};

struct WmmaGfx12 {
  static constexpr Feature kFeature = kWmmaGfx12;
  static constexpr int kDepth = 16;
  static int k(int group, int slot) { return 8 * (slot / 4) + 4 * group + slot % 4; }
  static int m(int group, int slot) { return 8 * group + slot; }
};

struct WmmaGfx12Bytes : WmmaGfx12 {
  static int k(int group, int slot) { return 8 * group + slot; }
};

template <int kInstructionDepth, Feature kNeeded = (kInstructionDepth == 16 ? kMfma : kMfmaDepth32)>
struct Mfma {
  static constexpr Feature kFeature = kNeeded;
  static constexpr int kDepth = kInstructionDepth;
  static int k(int group, int slot) { return kDepth / 4 * group + slot; }
  static int m(int group, int slot) { return 4 * group + slot; }
};

template <Type kType, class Input, class Sums>
struct Operands {
  using Item =
      std::conditional_t<kType == Type::fp8 || kType == Type::int8, std::uint8_t, std::uint16_t>;
  std::array<Item, sizeof(Input) / sizeof(Item)> a, b;
  std::array<std::conditional_t<kType == Type::int8, int, float>, sizeof(Sums) / 4> sums;
};

template <class Layout, Type kType, class LaneOperands>
void multiply_wave(Wave wave) {
  const auto of = [&](int lane) -> auto& {
    return *static_cast<LaneOperands*>(wave[lane].operands);
  };
  const int lanes = static_cast<int>(wave.size());
  double a[kSide][Layout::kDepth];
  double b[Layout::kDepth][kSide];
  for (int lane = 0; lane < lanes; ++lane) {
    const auto& own = of(lane);
    if (Layout::kFeature == kWmmaGfx11 &&
        (own.a != of(lane % kSide).a || own.b != of(lane % kSide).b)) {
      fault("the half-waves of a WMMA differ: lanes ", lane % kSide, " and ", lane);
    }
    for (int slot = 0; slot < std::ssize(own.a); ++slot) {
      const int k = Layout::k(lane / kSide, slot);
      a[lane % kSide][k] = input_value(kType, own.a[slot]);
      b[k][lane % kSide] = input_value(kType, own.b[slot]);
    }
  }
  double product[kSide][kSide] = {};
  for (int m = 0; m < kSide; ++m) {
    for (int k = 0; k < Layout::kDepth; ++k) {
      for (int n = 0; n < kSide; ++n) product[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < lanes; ++lane) {
    for (int slot = 0; auto& sum : of(lane).sums) {
      sum += product[Layout::m(lane / kSide, slot++)][lane % kSide];
    }
  }
}

template <class Layout, Type kType, class Input, class Sums>
Sums multiply(const char* builtin, Input a, Input b, Sums c, int modifiers = 0) {
  require(Layout::kFeature, builtin);
  if (modifiers != 0) {
    fault("the emulator has no broadcast, lane swizzle, clamp or unsigned operand");
  }
  Operands<kType, Input, Sums> operands;
  std::memcpy(&operands.a, &a, sizeof a);
  std::memcpy(&operands.b, &b, sizeof b);
  std::memcpy(&operands.sums, &c, sizeof c);
  join_wave(multiply_wave<Layout, kType, decltype(operands)>, &operands);
  ++running->products;
  return std::bit_cast<Sums>(operands.sums);
}

}  // namespace

Floats8 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(Halves16 a, Halves16 b, Floats8 c) {
  return multiply<WmmaGfx11, Type::float16>(__func__, a, b, c);
}

Floats8 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(Shorts16 a, Shorts16 b, Floats8 c) {
  return multiply<WmmaGfx11, Type::bfloat16>(__func__, a, b, c);
}

Floats8 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(Halves8 a, Halves8 b, Floats8 c) {
  return multiply<WmmaGfx12, Type::float16>(__func__, a, b, c);
}

Floats8 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(Shorts8 a, Shorts8 b, Floats8 c) {
  return multiply<WmmaGfx12, Type::bfloat16>(__func__, a, b, c);
}

Floats4 __builtin_amdgcn_mfma_f32_16x16x16f16(Halves4 a, Halves4 b, Floats4 c, int cbsz, int abid,
                                              int blgp) {
  return multiply<Mfma<16>, Type::float16>(__func__, a, b, c, cbsz | abid | blgp);
}

Floats4 __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Shorts4 a, Shorts4 b, Floats4 c, int cbsz,
                                                  int abid, int blgp) {
  return multiply<Mfma<16>, Type::bfloat16>(__func__, a, b, c, cbsz | abid | blgp);
}

Floats4 __builtin_amdgcn_mfma_f32_16x16x32_f16(Halves8 a, Halves8 b, Floats4 c, int cbsz, int abid,
                                               int blgp) {
  return multiply<Mfma<32>, Type::float16>(__func__, a, b, c, cbsz | abid | blgp);
}

Floats4 __builtin_amdgcn_mfma_f32_16x16x32_bf16(BFloats8 a, BFloats8 b, Floats4 c, int cbsz,
                                                int abid, int blgp) {
  return multiply<Mfma<32>, Type::bfloat16>(__func__, a, b, c, cbsz | abid | blgp);
}

Ints8 __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(bool a_is_signed, Ints4 a, bool b_is_signed,
                                                 Ints4 b, Ints8 c, bool clamp) {
  return multiply<WmmaGfx11, Type::int8>(__func__, a, b, c, !a_is_signed || !b_is_signed || clamp);
}

Floats8 __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(Ints2 a, Ints2 b, Floats8 c) {
  return multiply<WmmaGfx12Bytes, Type::fp8>(__func__, a, b, c);
}

Ints8 __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(bool a_is_signed, Ints2 a, bool b_is_signed,
                                                       Ints2 b, Ints8 c, bool clamp) {
  return multiply<WmmaGfx12Bytes, Type::int8>(__func__, a, b, c,
                                              !a_is_signed || !b_is_signed || clamp);
}

Ints4 __builtin_amdgcn_mfma_i32_16x16x16i8(int a, int b, Ints4 c, int cbsz, int abid, int blgp) {
  return multiply<Mfma<16, kMfmaBytes16>, Type::int8>(__func__, a, b, c, cbsz | abid | blgp);
}

Ints4 __builtin_amdgcn_mfma_i32_16x16x32_i8(long a, long b, Ints4 c, int cbsz, int abid, int blgp) {
  return multiply<Mfma<32, kMfmaBytes32>, Type::int8>(__func__, a, b, c, cbsz | abid | blgp);
}

Floats4 __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(long a, long b, Floats4 c, int cbsz, int abid,
                                                   int blgp) {
  return multiply<Mfma<32, kMfmaBytes32>, Type::fp8>(__func__, a, b, c, cbsz | abid | blgp);
}

Ints4 __builtin_amdgcn_mfma_i32_16x16x64_i8(Ints4 a, Ints4 b, Ints4 c, int cbsz, int abid,
                                            int blgp) {
  return multiply<Mfma<64>, Type::int8>(__func__, a, b, c, cbsz | abid | blgp);
}

// Type 0 is E4M3, and 127 is a scale of 1. The order of k then has no effect, and this one is not
// the hardware's.
Floats4 __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(Ints8 a, Ints8 b, Floats4 c, int a_type,
                                                         int b_type, int a_scale_byte, int a_scale,
                                                         int b_scale_byte, int b_scale) {
  if ((a_type | b_type | a_scale_byte | b_scale_byte) != 0 || a_scale != 127 || b_scale != 127) {
    fault("the emulator has f8f6f4 only for E4M3 with scales of 1");
  }
  return multiply<Mfma<128, kMfmaF8f6f4>, Type::fp8>(__func__, a, b, c);
}
