// The matrix instructions: D[m, n] = C[m, n] + the sum over k of A[m, k] B[k, n].
//
// In all of them a lane holds row m = lane % 16 of A, and column n = lane % 16 of B, C and D. AMD
// does not document the order of the additions, so the model rounds the exact sum once.
#include <cstring>

#include "builtins.h"
#include "half_floats.h"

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

template <int kInstructionDepth>
struct Mfma {
  static constexpr Feature kFeature = kInstructionDepth == 32 ? kMfmaDepth32 : kMfma;
  static constexpr int kDepth = kInstructionDepth;
  static int k(int group, int slot) { return kDepth / 4 * group + slot; }
  static int m(int group, int slot) { return 4 * group + slot; }
};

template <class Input, class Sums>
struct Operands {
  std::array<std::uint16_t, sizeof(Input) / 2> a, b;
  std::array<float, sizeof(Sums) / 4> sums;
};

template <class Layout, Half kType, class LaneOperands>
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
    for (int slot = 0; float& sum : of(lane).sums) {
      sum = static_cast<float>(sum + product[Layout::m(lane / kSide, slot++)][lane % kSide]);
    }
  }
}

template <class Layout, Half kType, class Input, class Sums>
Sums multiply(const char* builtin, Input a, Input b, Sums c, int modifiers = 0) {
  require(Layout::kFeature, builtin);
  if (modifiers != 0) fault("the model has no MFMA with a broadcast or a lane swizzle");
  Operands<Input, Sums> operands;
  std::memcpy(&operands.a, &a, sizeof a);
  std::memcpy(&operands.b, &b, sizeof b);
  std::memcpy(&operands.sums, &c, sizeof c);
  join_wave(multiply_wave<Layout, kType, decltype(operands)>, &operands);
  ++running->products;
  return std::bit_cast<Sums>(operands.sums);
}

}  // namespace

Floats8 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(Halves16 a, Halves16 b, Floats8 c) {
  return multiply<WmmaGfx11, Half::float16>(__func__, a, b, c);
}

Floats8 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(Shorts16 a, Shorts16 b, Floats8 c) {
  return multiply<WmmaGfx11, Half::bfloat16>(__func__, a, b, c);
}

Floats8 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(Halves8 a, Halves8 b, Floats8 c) {
  return multiply<WmmaGfx12, Half::float16>(__func__, a, b, c);
}

Floats8 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(Shorts8 a, Shorts8 b, Floats8 c) {
  return multiply<WmmaGfx12, Half::bfloat16>(__func__, a, b, c);
}

Floats4 __builtin_amdgcn_mfma_f32_16x16x16f16(Halves4 a, Halves4 b, Floats4 c, int cbsz, int abid,
                                              int blgp) {
  return multiply<Mfma<16>, Half::float16>(__func__, a, b, c, cbsz | abid | blgp);
}

Floats4 __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Shorts4 a, Shorts4 b, Floats4 c, int cbsz,
                                                  int abid, int blgp) {
  return multiply<Mfma<16>, Half::bfloat16>(__func__, a, b, c, cbsz | abid | blgp);
}

Floats4 __builtin_amdgcn_mfma_f32_16x16x32_f16(Halves8 a, Halves8 b, Floats4 c, int cbsz, int abid,
                                               int blgp) {
  return multiply<Mfma<32>, Half::float16>(__func__, a, b, c, cbsz | abid | blgp);
}

Floats4 __builtin_amdgcn_mfma_f32_16x16x32_bf16(BFloats8 a, BFloats8 b, Floats4 c, int cbsz,
                                                int abid, int blgp) {
  return multiply<Mfma<32>, Half::bfloat16>(__func__, a, b, c, cbsz | abid | blgp);
}
