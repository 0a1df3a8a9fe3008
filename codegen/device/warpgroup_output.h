// Takes a wave's wgmma sums to the output. Of each 8 tokens a lane has two, and of each tile two
// adjacent rows, so a store fills whole 32-byte sectors with no help from shared memory.
#pragma once

#include "hopper.h"
#include "output_block.h"

namespace fpx {

template <class Spec, class Block>
struct WarpgroupOutput {
  using Value = typename Spec::Value;
  static constexpr int kRowTiles = Spec::kRowTiles;
  static constexpr int kTiles = Block::kOperands * kRowTiles;
  static constexpr int kOctets = Spec::kTokens / 8;
  // The blocks of a cluster take turns with the octets of tokens.
  static constexpr int kOwnOctets = ceil_div(kOctets, Spec::kSplits);
  // Whose other operands are all asked for before the first is used.
  static constexpr int kBatchOctets = larger(
      20 / larger(kRowTiles * (Spec::kHasGate + Spec::kHasResidual) + kIsByte<typename Spec::Input>,
                  1),
      1);

  using Sums = float[kTiles][4 * kOctets];

  const Block& block;
  int first_row;  // of the lane, in the block
  int rank;
  typename Block::RowTerms terms[kRowTiles][2];

  FPX_INLINE WarpgroupOutput(const Block& of, int wave, int cluster_rank)
      : block(of),
        first_row(wave * kRowTiles * kTileRows + Matrix::first_row(thread_index() % kLanes)),
        rank(cluster_rank) {
    FPX_UNROLL
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      terms[i / 2][i % 2] = block.load_terms(first_row + i / 2 * kTileRows + i % 2);
    }
  }

  // Leaves the block's own octets first in `sums`, added in the order of the ranks.
  FPX_INLINE void add_splits(Sums& sums, u32 area) const {
    const auto address = [&](int from, int octet, int tile) {
      const int part = (from * kOwnOctets + octet) * kTiles + tile;
      return area + 16 * (part * Spec::kWaves * kLanes + thread_index());
    };
    wait_for_cluster();  // each block has started
    FPX_UNROLL
    for (int i = 0; i < kOctets * kTiles; ++i) {
      const int octet = i / kTiles;
      store_in_block(octet % Spec::kSplits, address(rank, octet / Spec::kSplits, i % kTiles),
                     sums[i % kTiles] + 4 * octet);
    }
    arrive_at_cluster();
    wait_for_cluster();
    FPX_UNROLL
    for (int i = 0; i < kOwnOctets * kTiles; ++i) {
      float* const totals = sums[i % kTiles] + 4 * (i / kTiles);
      FPX_UNROLL
      for (int from = 0; from < Spec::kSplits; ++from) {
        float part[4];
        load_shared(address(from, i / kTiles, i % kTiles), part);
        FPX_UNROLL
        for (int j = 0; j < 4; ++j) totals[j] = from == 0 ? part[j] : totals[j] + part[j];
      }
    }
  }

  // Of the lane's own.
  FPX_INLINE int token(int index) const {
    return (index / 2 * Spec::kSplits + rank) * 8 + thread_index() % 4 * 2 + index % 2;
  }

  template <bool kIsWhole, int kFirst, int kCount>
  FPX_INLINE void store_batch(const Sums& sums, int last_token) const {
    const int last_row = block.rows - block.first_row - 2;
    typename Block::template TokenTerms<2> others[kCount][kRowTiles];
    FPX_UNROLL
    for (int i = 0; i < kCount * kRowTiles; ++i) {
      const int own = token(kFirst + i / kRowTiles);
      const int row = first_row + i % kRowTiles * kTileRows;
      others[i / kRowTiles][i % kRowTiles] = block.template load_token_terms<2>(
          kIsWhole ? own : smaller(own, last_token), kIsWhole ? row : smaller(row, last_row));
    }
    FPX_UNROLL
    for (int i = 0; i < kCount * kRowTiles; ++i) {
      const int index = kFirst + i / kRowTiles;
      const int tile = i % kRowTiles;
      float outputs[2];
      FPX_UNROLL
      for (int j = 0; j < 2; ++j) {
        float operands[Block::kOperands];
        FPX_UNROLL
        for (int operand = 0; operand < Block::kOperands; ++operand) {
          operands[operand] = sums[operand * kRowTiles + tile][index / 2 * 4 + 2 * j + index % 2];
        }
        outputs[j] = Block::finish(operands, terms[tile][j], others[i / kRowTiles][tile], j);
      }
      const int row = first_row + tile * kTileRows;
      if (kIsWhole || (token(index) <= last_token && row <= last_row)) {
        *reinterpret_cast<u32*>(block.out(token(index), row)) =
            round_to_pair<Value>(outputs[0], outputs[1]);
      }
    }
  }

  template <bool kIsWhole>
  FPX_INLINE void store_all(const Sums& sums, int last_token) const {
    static_for<ceil_div(kOwnOctets, kBatchOctets)>([&](auto batch) {
      constexpr int kFirst = decltype(batch)::value * kBatchOctets;
      store_batch<kIsWhole, 2 * kFirst, 2 * smaller(+kBatchOctets, kOwnOctets - kFirst)>(
          sums, last_token);
    });
  }

  FPX_INLINE void store(const Sums& sums, i64 tokens) const {
    const int last_token = smaller<i64>(tokens - block.first_token, Spec::kTokens) - 1;
    if (kOctets % Spec::kSplits == 0 && last_token == Spec::kTokens - 1 &&
        block.first_row + Block::kRows <= block.rows) {
      store_all<true>(sums, last_token);
    } else {
      store_all<false>(sums, last_token);
    }
  }
};

}  // namespace fpx
