// Copies a block's activations from global to shared memory, past the registers.
//
// The lanes of a copy fill adjacent places, as CDNA demands. So it is the sources that are
// permuted, by the inverse of the layout.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/gemm/x_layout.h"

namespace fpx {

template <class Spec, class SharedX>
struct XCopier {
  static constexpr int kInputBytes = sizeof(typename Spec::Input);
  static constexpr int kRowBytes = Spec::kK * kInputBytes;
  static constexpr int kSpanBytes = 2 * SharedX::kK;
  static constexpr bool kEven = Spec::kK % kTileK == 0;
  static constexpr int kTokensPerCopy = Spec::kThreads * Mma::kCopyBytes / SharedX::kTokenBytes;
  static constexpr int kPlaneCopies = Spec::kBlockM / kTokensPerCopy;
  static constexpr int kCopies = SharedX::kPlanes * kPlaneCopies;  // of a thread, for a span
  static_assert(Spec::kBlockM % kTokensPerCopy == 0 && kTokensPerCopy % SharedX::kPeriod == 0);
  static_assert(Mma::kCopyBytes * SharedX::kPlanes == 16 && kRowBytes % 16 == 0);

  const u32 place = thread_index() * Mma::kCopyBytes;
  const int own_byte = 16 * SharedX::source_vector(place);  // in a span
  const u32 destination = Mma::copy_destination(place);
  const u8* sources[kPlaneCopies];
  int byte = 0;  // of their rows, where the sources are now

  // Tokens past M are clamped to the last one, and their results are never stored.
  template <class Block>
  FPX_INLINE XCopier(const LinearArguments<Spec::kSegments>& args, const Block& block) {
    const u8* const x = static_cast<const u8*>(args.x) + (kEven ? own_byte : 0) +
                        kInputBytes * block.first_token * args.x_stride;
    FPX_UNROLL
    for (int i = 0; i < kPlaneCopies; ++i) {
      const int token = i * kTokensPerCopy + place / SharedX::kTokenBytes;
      sources[i] =
          x + kInputBytes * block.x_row(smaller(token, block.last_token)) * u32(args.x_stride);
    }
  }

  FPX_INLINE void seek(int to) {
    // With a step that may be negative, ptxas keeps the halves of each pointer apart.
    constexpr bool kOnlyAdvances = kEven && Spec::kStaggerTiles == 1;
    const i64 step = kOnlyAdvances ? i64{u32(to - byte)} : i64{to - byte};
    FPX_UNROLL
    for (const u8*& source : sources) source += step;
    byte = to;
  }

  // Span kPart of the kParts in a K tile. They must be started in order. Past K, it is zero.
  template <int kPart, int kParts>
  FPX_INLINE void start(u8* shared, int k_tile) {
    const int first = (k_tile * kParts + kPart) * kSpanBytes;
    if constexpr (!kEven) {
      seek(smaller(first + own_byte, kRowBytes - 16));
    } else if constexpr (kPart == 0) {
      seek(first);
    }
    u8* const base = keep_as_base(shared + destination);
    static_for<kCopies>([&](auto index) {
      constexpr int kPlane = decltype(index)::value % SharedX::kPlanes;
      constexpr int kCopy = decltype(index)::value / SharedX::kPlanes;
      u8* const to =
          base + kPlane * SharedX::kPlaneBytes + kCopy * kTokensPerCopy * SharedX::kTokenBytes;
      if constexpr (kEven) {
        Mma::template start_copy<kPlane * Mma::kCopyBytes>(to, sources[kCopy] + kPart * kSpanBytes);
      } else {
        Mma::template start_copy<0>(to, sources[kCopy], first + own_byte < kRowBytes);
      }
    });
  }
};

}  // namespace fpx
