// The interface of a GPU family's matrix multiply-accumulate. Each family defines one struct, Mma,
// which multiplies the 16 rows of a weight tile by kM tokens over one slice: kSliceSteps steps of
// K.
//
// A lane decodes kLaneQuarters adjacent quarters of kLaneRows adjacent rows into pairs, which are
// two 16-bit values in a word (or four 8-bit ones). A row's pairs are ordered
// [step][half][quarter], and the lane's activations must be in the same order. The family's row in
// codegen/target.cpp repeats those two constants.
//
//   first_row, first_quarter    where a lane's rows and quarters start in the tile
//   kPlanes                     the number of planes in shared memory; see gemm/x_layout.h
//   Accumulator                 a lane's accumulator fragment: an array of floats
//   XFragment                   a lane's fragment of the activations
//   lane_row(i)                 the lane's row that accumulator element i belongs to
//   load_x(vector_at, lane)     loads an XFragment; vector_at(token, plane, i) is in an XLayout
//   multiply<T>(pairs, x, acc)  acc += pairs * x
//   total(acc, i, lane)         result i of kResults. All lanes must call it
//   result_row, result_token    where that result lies in the output
//   acc_token(lane, i)          the token that accumulator element i belongs to
//   fragment_token(lane, i)     the i-th of the tokens in a lane's XFragment
//
// A family with asynchronous copies from global to shared memory also has:
//
//   copy_destination(place)          names a lane's place. Adjacent lanes must have adjacent ones
//   start_copy<kOffset>(to, from)    copies kCopyBytes at from + kOffset
//   commit_copies()                  ends a group of copies
//   wait_for_copies<kLeft, kSize>()  waits for all but the latest groups, of at least kSize each
//   sync_block_copying()             a barrier that leaves copies in flight
#pragma once

#include "codegen/device/common/dtypes.h"
#include "codegen/device/common/layout.h"

namespace fpx {

struct MmaDefaults {
  static constexpr int kBankBytes = 128;             // of all banks of shared memory together
  static constexpr int kPlanePadding = 0;            // bytes between two planes
  static constexpr bool kFlushesSubnormals = false;  // whether a subnormal weight reads as zero
  static constexpr bool kTakesOnlyFloat16Weights = false;  // even with bfloat16 activations
  static constexpr bool kWidensE4m3 = false;  // whether widen_bytes converts it in hardware
  static constexpr bool kWidensE5m2 = false;
  static constexpr int kCopyBytes = 0;  // of a lane, if it has asynchronous copies
  // If not 0, a lane's accumulators have this many adjacent tokens, a quarter of kM, and the lane
  // kTokenLanes further on has the next ones. An XFragment is then four words, of one token.
  static constexpr int kLaneTokens = 0;
  static constexpr int kTokenLanes = 0;

  // For coalescing, a lane may load the codes of another lane, and then shuffle them to it.
  FPX_INLINE static int coalesced_lane(int lane) { return lane; }
  FPX_INLINE static u32 shuffle_back(u32 word) { return word; }

  // The low or the high two bytes, which are floats with that many mantissa bits, as a pair.
  template <class T, int kMantissaBits, int kHalf>
  FPX_INLINE static u32 widen_bytes(u32 bytes);

  // Swaps each four words of a lane with those of the other quarters, as a 4x4 matrix.
  template <int kWords>
  FPX_INLINE static void transpose_quarters(u32 (&words)[kWords]);

  template <class Accumulator>
  FPX_INLINE static float total(const Accumulator& acc, int i, int) {
    return acc[i];
  }
};

// The lane layout of AMD's MMAs. Lane l holds row l % 16. Each 16 lanes read their own plane of the
// activations, and so divide the four quarters of K among them.
template <int kPlaneCount>
struct RowPerLane : MmaDefaults {
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kLaneRows = 1;
  static constexpr int kLaneQuarters = kQuarters / kPlanes;
  static constexpr int kSliceSteps = kPlanes == 4 ? 2 : 1;  // enough for a 16-byte load

  FPX_INLINE static int plane(int lane) { return lane / 16 % kPlanes; }
  FPX_INLINE static int first_row(int lane) { return lane % 16; }
  FPX_INLINE static int first_quarter(int lane) { return plane(lane) * kLaneQuarters; }
  FPX_INLINE static constexpr int lane_row(int) { return 0; }
  FPX_INLINE static int fragment_token(int lane, int) { return lane % 16; }
  FPX_INLINE static int result_row(int lane, int) { return lane % 16; }
};

}  // namespace fpx
