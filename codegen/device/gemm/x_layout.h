// The layout of the activations in shared memory: [plane][token][16-byte vector].
//
// A plane holds the quarters of K that one set of 16 lanes multiplies, so that a lane's fragment is
// whole vectors. An XOR swizzle by token puts the same k of neighbouring tokens in different banks,
// with no padding.
//
// A copy of 16 bytes cannot deal a vector out to planes. With kInOrder there is only one, each set
// of lanes reads whole vectors, and the weights are transposed to match (Mma::transpose_quarters).
#pragma once

#include "codegen/device/common/layout.h"

namespace fpx {

template <int kTokens, int kStepCount, bool kInOrder = false>
struct XLayout {
  static constexpr int kPlanes = kInOrder ? 1 : Mma::kPlanes;
  static constexpr bool kTransposesWeights = kPlanes != Mma::kPlanes;
  static constexpr int kBlockM = kTokens;
  static constexpr int kK = kStepCount * kStepK;
  static constexpr int kSlices = kStepCount / Mma::kSliceSteps;
  static constexpr int kTokenBytes = 2 * kK / kPlanes;
  static constexpr int kPlaneBytes = kBlockM * kTokenBytes + Mma::kPlanePadding;
  static constexpr int kBytes = kPlanes * kPlaneBytes;
  static constexpr int kSliceVectors = kTokenBytes / 16 / kSlices;
  static constexpr u32 kTokensInBanks = larger(Mma::kBankBytes / kTokenBytes, 1);
  static constexpr u32 kSwizzled = smaller(+kTokenBytes, +Mma::kBankBytes) / 16;
  static constexpr u32 kPeriod = kTokensInBanks * kSwizzled;  // in tokens

  FPX_INLINE static u32 swizzled(u32 token, u32 index) {
    return index ^ (token / kTokensInBanks % kSwizzled);
  }

  // The vector of its token's span that this byte of a plane comes from.
  FPX_INLINE static u32 source_vector(u32 byte) {
    return swizzled(byte / kTokenBytes, byte % kTokenBytes / 16) * kPlanes +
           byte % 16 * kPlanes / 16;
  }

  // The address for token `first` + `token`. If `first` is constant, most of it is an immediate.
  template <bool kInRing = false, class Byte>
  FPX_INLINE static Byte* address(Byte* shared, u32 first, u32 token, u32 plane, u32 index) {
    token += first % kPeriod;
    Byte* base = shared + (plane * kPlaneBytes + token * kTokenBytes + 16 * swizzled(token, index));
    if constexpr (kInRing) base = keep_as_base(base);
    return base + first / kPeriod * kPeriod * kTokenBytes;
  }

  // Stores a vector of 8 adjacent k, which has one pair of each quarter, across the planes.
  FPX_INLINE static void store(u8* shared, u32 first, u32 token, u32 vector,
                               const Words<4>& values) {
    constexpr int kWords = 4 / kPlanes;
    u8* const to =
        address(shared, first, token, 0, vector / kPlanes) + vector % kPlanes * 4 * kWords;
    FPX_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) {
      Words<kWords> part;
      FPX_UNROLL
      for (int i = 0; i < kWords; ++i) part.word[i] = values.word[plane * kWords + i];
      *reinterpret_cast<Words<kWords>*>(to + plane * kPlaneBytes) = part;
    }
  }

  FPX_INLINE static void store_pair(u8* shared, u32 first, u32 token, u32 vector, u32 quarter,
                                    u32 pair) {
    constexpr int kWords = 4 / kPlanes;
    u8* const to = address(shared, first, token, quarter / kWords, vector / kPlanes);
    reinterpret_cast<u32*>(to)[vector % kPlanes * kWords + quarter % kWords] = pair;
  }

  // With fewer tokens than the instruction takes, they repeat.
  template <bool kInRing = false>
  FPX_INLINE static Mma::XFragment load(const u8* shared, int m_tile, int slice, int lane) {
    return Mma::load_x(
        [&](u32 token, u32 plane, u32 index) {
          if constexpr (kTransposesWeights) {
            index = index * Mma::kPlanes + plane;
            plane = 0;
          }
          return reinterpret_cast<const Words<4>*>(address<kInRing>(
              shared, m_tile * Mma::kM, token % kBlockM, plane, slice * kSliceVectors + index));
        },
        lane);
  }
};

}  // namespace fpx
