// An Mma for GPUs with no matrix unit, made of each lane's own dot products.
//
// A lane accumulates its plane's part of K for every token. At the end the lanes of a row reduce
// with shuffles, which leaves each with the result of one token.
#pragma once

#include "codegen/device/arch/mma.h"

namespace fpx {

template <class T, class Weight = Float16>
FPX_INLINE float multiply_add_pair(u32 weights, u32 x, float sum) {
  sum += to_float(Weight{static_cast<u16>(weights)}) * to_float(T{static_cast<u16>(x)});
  return sum +
         to_float(Weight{static_cast<u16>(weights >> 16)}) * to_float(T{static_cast<u16>(x >> 16)});
}

// Dot::add<T>(weights, x, sum) adds the dot product of two pairs.
template <class Dot>
struct SimtMma : RowPerLane<kLanes / 16> {
  static constexpr int kM = kPlanes;
  static constexpr int kResults = 1;
  static constexpr int kPlanePadding = 16;  // the planes of one token are read at once
  static constexpr bool kTakesOnlyFloat16Weights = true;

  using Accumulator = float[kM];
  struct XFragment {
    Words<4> of[kM];
  };

  FPX_INLINE static int result_token(int lane, int) { return plane(lane); }
  FPX_INLINE static int acc_token(int, int i) { return i; }
  FPX_INLINE static int fragment_token(int, int i) { return i; }

  template <class VectorAt>
  FPX_INLINE static XFragment load_x(VectorAt vector_at, int lane) {
    XFragment x;
    FPX_UNROLL
    for (int i = 0; i < kM; ++i) x.of[i] = *vector_at(i, plane(lane), 0);
    return x;
  }

  template <class T, class Weight = Float16>
  FPX_INLINE static void multiply(const u32 (&pairs)[1][4], const XFragment& x, Accumulator& acc) {
    FPX_UNROLL
    for (int word = 0; word < 4; ++word) {
      FPX_UNROLL
      for (int i = 0; i < kM; ++i) {
        if constexpr (kSame<Weight, Float16>) {
          acc[i] = Dot::template add<T>(pairs[0][word], x.of[i].word[word], acc[i]);
        } else {
          acc[i] = multiply_add_pair<T, Weight>(pairs[0][word], x.of[i].word[word], acc[i]);
        }
      }
    }
  }

  // One step of the reduction: a lane keeps one of two tokens, and sends its partial sum of the
  // other to the lane that keeps that one.
  FPX_INLINE static float merge(float first, float second, int lane, int distance) {
    const bool keeps_second = (lane & distance) != 0;
    return (keeps_second ? second : first) +
           shuffle(keeps_second ? first : second, lane ^ distance);
  }

  FPX_INLINE static float total(const Accumulator& acc, int, int lane) {
    const float first = merge(acc[0], acc[1], lane, 16);
    if constexpr (kM == 2) {
      return first;
    } else {
      return merge(first, merge(acc[kM - 2], acc[kM - 1], lane, 16), lane, 32);
    }
  }
};

}  // namespace fpx
