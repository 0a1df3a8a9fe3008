// Takes one tile's depth of activations to a wave's own piece of shared memory. Global loads are
// then wide and contiguous, whatever order the matrix instruction wants.
#pragma once

#include "arguments.h"
#include "layout.h"

namespace fpx {

template <class Spec>
struct TokenStage {
  static constexpr int kLoadDepth = 8;  // 16 bytes
  static constexpr int kLanesPerToken = kTileDepth / kLoadDepth;
  static constexpr int kTokensPerLoad = Matrix::kLanes / kLanesPerToken;
  static constexpr int kLoads = Spec::kTokens / kTokensPerLoad;
  static_assert(Spec::kTokens % kTokensPerLoad == 0);
  // Whether every wave's every tile lies inside K.
  static constexpr bool kEven = Spec::kDepth % (kTileDepth * Spec::kWaves) == 0;

  const u8* x;  // the block's first token
  u32 token_bytes;
  int last_token;
  int lane;
  Words<4> held[kLoads];

  FPX_INLINE int token(int load) const { return load * kTokensPerLoad + lane / kLanesPerToken; }
  FPX_INLINE int depth(int tile) const {
    return tile * kTileDepth + lane % kLanesPerToken * kLoadDepth;
  }

  FPX_INLINE u32 element(u32 row, int k) const {
    return *reinterpret_cast<const u16*>(x + (row + 2 * smaller(k, Spec::kDepth - 1)));
  }

  // Addresses are clamped, not predicated: a branch around a load makes AMD's compiler wait for
  // all loads in flight. Tokens past the last are repeats whose sums are never stored.
  FPX_INLINE void load(int tile) {
    const int k = depth(tile);
    FPX_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const u32 row = smaller(token(i), last_token) * token_bytes;
      if constexpr (Spec::kDepth % kLoadDepth == 0) {
        const int inside = kEven ? k : smaller(k, Spec::kDepth - kLoadDepth);
        held[i] = *reinterpret_cast<const Words<4>*>(x + (row + 2 * inside));
      } else {
        FPX_UNROLL
        for (int j = 0; j < 4; ++j) {
          held[i].word[j] = element(row, k + 2 * j) | element(row, k + 2 * j + 1) << 16;
        }
      }
    }
  }

  // Past K the activations are zero. Only a wave's last tile can reach there.
  template <bool kLastTile>
  FPX_INLINE void store(u8* shared, int tile) const {
    FPX_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      Words<4> values = held[i];
      if constexpr (kLastTile && !kEven) {
        FPX_UNROLL
        for (int j = 0; j < 4; ++j) {
          const int inside = Spec::kDepth - depth(tile) - 2 * j;
          values.word[j] &= inside >= 2 ? 0xFFFFFFFFU : (inside == 1 ? 0xFFFFU : 0);
        }
      }
      *reinterpret_cast<Words<4>*>(shared + token(i) * Spec::kTokenBytes +
                                   lane % kLanesPerToken * 16) = values;
    }
  }
};

}  // namespace fpx
