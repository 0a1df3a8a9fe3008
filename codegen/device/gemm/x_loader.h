// Copies a block's activations from global to shared memory, one span of SharedX::kK at a time.
// `load` reads them into the registers of kThreads threads, coalesced, and `store` writes them in
// the order that the MMA needs.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/gemm/x_layout.h"

namespace fpx {

// kEven says that every span lies wholly inside K.
template <class Spec, class SharedX, int kThreads, bool kEven>
struct XLoader {
  // Here K counts 16-bit items, of which one may be two 8-bit activations.
  static constexpr int kInputBytes = sizeof(typename Spec::Input);
  static constexpr int kK = Spec::kK * kInputBytes / 2;
  static constexpr int kVectors = SharedX::kK / kVectorK;
  static constexpr int kTokensPerLoad = kThreads / kVectors;
  static constexpr int kLoads = SharedX::kBlockM / kTokensPerLoad;
  static_assert(SharedX::kBlockM % kTokensPerLoad == 0);

  const u8* x;  // the block's first token
  u32 thread;
  u32 offsets[kLoads];  // of each load's token, and of its vector too where all are inside K
  Words<4> held[kLoads];

  // Tokens past M are clamped to the last one, and their results are never stored.
  template <class Block>
  FPX_INLINE XLoader(const LinearArguments<Spec::kSegments>& args, const Block& block, int index)
      : x(static_cast<const u8*>(args.x) + kInputBytes * block.first_token * args.x_stride),
        thread(index) {
    FPX_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int token = smaller<int>(i * kTokensPerLoad + thread / kVectors, block.last_token);
      offsets[i] =
          kInputBytes * block.x_row(token) * u32(args.x_stride) + (kEven ? 2 * first_k(0) : 0);
    }
  }

  FPX_INLINE int first_k(int span) const {
    return span * SharedX::kK + thread % kVectors * kVectorK;
  }

  FPX_INLINE u32 element(u32 offset, int k) const {
    return *reinterpret_cast<const u16*>(x + (offset + 2 * smaller(k, kK - 1)));
  }

  // Addresses are clamped, not predicated: a branch around a load makes AMD's compiler wait for
  // all loads in flight.
  FPX_INLINE void load(int span) {
    const int k = first_k(span);
    FPX_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      u32& offset = offsets[i];
      if constexpr (kEven) {
        keep_as_offset(offset);
        held[i] = *reinterpret_cast<const Words<4>*>(x + u32(2 * SharedX::kK * span) + offset);
      } else if constexpr (kK % kVectorK == 0) {
        const int inside = smaller(k, kK - kVectorK);
        held[i] = *reinterpret_cast<const Words<4>*>(x + (offset + 2 * inside));
      } else {
        FPX_UNROLL
        for (int j = 0; j < 4; ++j) {
          held[i].word[j] = element(offset, k + 2 * j) | element(offset, k + 2 * j + 1) << 16;
        }
      }
    }
  }

  // For a weight whose quarters are runs of adjacent k: the whole vector goes to one quarter.
  FPX_INLINE void store_in_runs(u8* shared, int first, const Words<4>& values) const {
    using Tile = PackedTile<Spec>;
    constexpr u32 kRunVectors = Tile::kRunK / kVectorK;
    const u32 run = thread % kVectors / kRunVectors;
    const u32 place = run / kQuarters * kRunVectors + thread % kRunVectors;
    const auto value = [&](int k) { return values.word[k / 2] >> (k % 2 * 16) & 0xFFFFU; };
    FPX_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int k = Tile::first_of_pair(i);
      SharedX::store_pair(shared, first, thread / kVectors, 4 * place + i, run % kQuarters,
                          value(k) | value(k + Tile::kPairDistance) << 16);
    }
  }

  // Past K the activations are zero.
  template <bool kInsideK = kEven>
  FPX_INLINE void store(u8* shared, int span) const {
    FPX_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      Words<4> values = keep_whole(held[i]);
      if constexpr (!kInsideK) {
        FPX_UNROLL
        for (int j = 0; j < 4; ++j) {
          constexpr bool kWholeVectors = kK % kVectorK == 0;
          const int inside = kK - first_k(span) - (kWholeVectors ? 0 : 2 * j);
          values.word[j] &= inside >= 2 ? 0xFFFFFFFFU : (inside == 1 ? 0xFFFFU : 0);
        }
      }
      if constexpr (PackedTile<Spec>::kRunK == 0) {
        SharedX::store(shared, i * kTokensPerLoad, thread / kVectors, thread % kVectors, values);
      } else {
        store_in_runs(shared, i * kTokensPerLoad, values);
      }
    }
  }
};

}  // namespace fpx
