// A wave's accumulators and its inner loop: Spec::kNTiles tiles along N for each operand of the
// epilogue, by Spec::kBlockM tokens.
#pragma once

#include "codegen/device/common/items.h"
#include "codegen/device/gemm/group_accumulator.h"
#include "codegen/device/gemm/group_columns.h"

namespace fpx {

template <class Spec>
struct WaveAccumulator {
  static constexpr int kTiles = Spec::Epilogue::kOperands * Spec::kNTiles;
  static constexpr int kMTiles = ceil_div(Spec::kBlockM, Mma::kM);
  // The hardware's byte conversion needs another order of k (see PairDecoder::widen). Where several
  // weight tiles share each fragment of x, it is cheaper to reorder x than the weights.
  static constexpr bool kSwapsX =
      PairDecoder<Spec>::kWidensBytes && !kIsByte<typename Spec::Input> && kTiles >= 2 * kMTiles;
  static_assert(!kSwapsX || Mma::kLaneQuarters == 1);
  static_assert(Spec::kTokenBytes >= 4 * kTiles * kTileN);

  static constexpr bool kHasGroupColumns =
      Spec::layout().has_two_levels() && Spec::kBlockM == Mma::kLaneTokens;

  using Pairs = typename UnpackedTile<Spec>::WeightFragment[kTiles];

  Mma::Accumulator acc[kTiles][kMTiles] = {};
  typename Either<kHasGroupColumns, GroupColumns<Spec, kTiles>,
                  GroupAccumulator<Spec, kTiles, kMTiles>>::Type group;

  // Each step's two pairs are k = {0, 1} and {8, 9}. A quad's bytes are k = {0, 8, 1, 9}.
  template <class XFragment>
  FPX_INLINE static XFragment in_weights_order(const XFragment& x) {
    XFragment ordered = x;
    if constexpr (kSwapsX) {
      FPX_UNROLL
      for (int i = 0; i < 4; ++i) {
        ordered.word[i] = alternate_halves(x.word[i & 2], x.word[i | 1], i % 2);
      }
    }
    return ordered;
  }

  template <class SharedX, int kSlice>
  FPX_INLINE static void decode(const UnpackedTile<Spec> (&weights)[kTiles], Pairs& pairs) {
    static_assert(!kSwapsX || !SharedX::kTransposesWeights);
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      weights[tile].template decode<kSlice, kSwapsX>(pairs[tile]);
      if constexpr (SharedX::kTransposesWeights) Mma::transpose_quarters(pairs[tile][0]);
    }
  }

  template <int kSlice, int kMTile>
  FPX_INLINE void multiply(const UnpackedTile<Spec> (&weights)[kTiles], const Pairs& pairs,
                           const Mma::XFragment& x) {
    const Mma::XFragment fragment = in_weights_order(x);
    if constexpr (Spec::layout().scales_accumulators()) {
      group.template add<kSlice, kMTile>(weights, pairs, fragment, acc);
    } else {
      FPX_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        Mma::multiply<typename Spec::Input>(pairs[tile], fragment, acc[tile][kMTile]);
      }
    }
  }

  // Decodes part kPart of the weight tiles, and multiplies it by fragment(Index<i>) of the
  // activations, for each slice and within it each tile of tokens.
  template <class SharedX, int kPart, class Fragment>
  FPX_INLINE void add_fragments(const UnpackedTile<Spec> (&weights)[kTiles], Fragment fragment) {
    static_for<SharedX::kSlices>([&](auto slice) {
      constexpr int kSlice = decltype(slice)::value;
      Pairs pairs;
      decode<SharedX, kPart * SharedX::kSlices + kSlice>(weights, pairs);
      static_for<kMTiles>([&](auto m_tile) {
        constexpr int kMTile = decltype(m_tile)::value;
        multiply<kPart * SharedX::kSlices + kSlice, kMTile>(
            weights, pairs, fragment(Index<kSlice * kMTiles + kMTile>{}));
        schedule_barrier();
      });
    });
  }

  // The same for one buffer in shared memory. Its fragments are loaded a few MMAs ahead: left
  // alone, AMD's compiler waits for each load, or hoists them all until it spills.
  template <class SharedX, int kPart>
  FPX_INLINE void add(const UnpackedTile<Spec> (&weights)[kTiles], const u8* shared, int lane) {
    constexpr int kFragments = SharedX::kSlices * kMTiles;
    constexpr int kAhead = smaller<int>(smaller(3, kFragments), 64 / sizeof(Mma::XFragment));
    Mma::XFragment x[kAhead + 1];
    const auto load_fragment = [&](int index) {
      x[index % (kAhead + 1)] = SharedX::load(shared, index % kMTiles, index / kMTiles, lane);
    };
    FPX_UNROLL
    for (int index = 0; index < kAhead; ++index) load_fragment(index);
    add_fragments<SharedX, kPart>(weights, [&](auto index) FPX_LAMBDA {
      constexpr int kIndex = decltype(index)::value;
      if constexpr (kIndex + kAhead < kFragments) load_fragment(kIndex + kAhead);
      return x[kIndex % (kAhead + 1)];
    });
  }

  // After the last `add`.
  FPX_INLINE void convert_to_float() {
    if constexpr (kSame<typename Spec::Input, Int8>) {
      constexpr int kAccSize = sizeof(Mma::Accumulator) / 4;
      FPX_UNROLL
      for (int i = 0; i < kTiles * kMTiles; ++i) {
        Mma::Accumulator& own = acc[i / kMTiles][i % kMTiles];
        FPX_UNROLL
        for (int j = 0; j < kAccSize; ++j) own[j] = int32_to_float(own[j]);
      }
    }
  }

  // Where store_results puts a result. The second operand's rows follow the first's.
  FPX_INLINE static float* shared_result(u8* shared, int token, int row) {
    return reinterpret_cast<float*>(shared + token * Spec::kTokenBytes) + row;
  }

  // Writes the results of kCount tokens to shared memory, from token `first` on. kRows of a lane's
  // rows go in one store, if the weight's layout keeps them adjacent.
  template <int kCount, int kRows = 1>
  FPX_INLINE void store_results(u8* shared, int first, int lane) const {
    FPX_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      FPX_UNROLL
      for (int i = 0; i < ceil_div(kCount, Mma::kM); ++i) {
        FPX_UNROLL
        for (int result = 0; result < Mma::kResults; ++result) {
          if (Mma::lane_row(result) % kRows != 0) continue;
          Items<float, kRows> totals;
          FPX_UNROLL
          for (int j = 0; j < kRows; ++j) {
            totals.of[j] =
                keep_in_all_lanes(Mma::total(acc[tile][first / Mma::kM + i], result + 2 * j, lane));
          }
          const int token = i * Mma::kM + Mma::result_token(lane, result);
          if (kCount % Mma::kM == 0 || token < kCount) {
            const int row = PackedTile<Spec>::weight_row(Mma::result_row(lane, result));
            *reinterpret_cast<Items<float, kRows>*>(
                shared_result(shared, token, tile * kTileN + row)) = totals;
          }
        }
      }
    }
  }
};

}  // namespace fpx
