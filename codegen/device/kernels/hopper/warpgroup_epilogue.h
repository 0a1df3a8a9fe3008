// The warpgroup kernel's split-K reduction and epilogue. In wgmma's accumulator a lane holds two of
// each octet of 8 tokens, and two adjacent rows of each tile. The results are staged in shared
// memory, so that they are stored in whole cache lines.
#pragma once

#include "codegen/device/gemm/low_rank.h"
#include "codegen/device/kernels/hopper/scaled_pairs.h"
#include "codegen/device/kernels/hopper/staged_low_rank.h"

namespace fpx {

template <class Spec, class Block>
struct WarpgroupEpilogue {
  using Value = typename Spec::Value;
  static constexpr int kNTiles = Spec::kNTiles;
  static constexpr int kTiles = Block::kOperands * kNTiles;
  static constexpr int kOctets = Spec::kBlockM / 8;
  // The blocks of a cluster own the octets round-robin.
  static constexpr int kOwnOctets = ceil_div(kOctets, Spec::kSplitK);
  static constexpr int kWarpgroupN = kWarpgroupThreads / kLanes * kNTiles * kTileN;
  static constexpr int kVectorN = 8;
  static constexpr int kVectors = kWarpgroupN / kVectorN;
  static constexpr int kTokensAtOnce = kWarpgroupThreads / kVectors;
  // A gate and a residual come in after the staging, which then must not round.
  static constexpr bool kCombines = Spec::kHasGate || Spec::kHasResidual;
  static constexpr int kStagedBytes = kCombines ? 4 : 2;
  // With split-K, the staging has no memory of its own.
  static constexpr bool kStagesLowRank = Spec::kHasLowRank && Spec::kSplitK == 1;
  static_assert(Spec::kTokenBytes >= kWarpgroupN * kStagedBytes);

  using VectorParams = typename Block::template TokenParams<kVectorN>;
  using Accumulator = float[kTiles][4 * kOctets];

  const Block& block;
  int first_row;  // of the lane, in the block
  int rank;
  typename Block::RowParams params[kNTiles][2];
  float weight_scales[kTiles][2];  // the part of each row's scale that its weights take
  float token_scales[ceil_div(8 * kOwnOctets,
                              kLanes)];  // spread over the lanes

  FPX_INLINE WarpgroupEpilogue(const Block& of, int wave, int cluster_rank)
      : block(of),
        first_row(wave * kNTiles * kTileN + Mma::first_row(thread_index() % kLanes)),
        rank(cluster_rank) {
    FPX_UNROLL
    for (int first = 0; first < 8 * kOwnOctets; first += kLanes) {
      token_scales[first / kLanes] =
          block.token_scale(smaller(token(first + thread_index() % kLanes), block.last_token));
    }
    FPX_UNROLL
    for (int i = 0; i < 2 * kNTiles; ++i) {
      params[i / 2][i % 2] = block.load_params(first_row + i / 2 * kTileN + i % 2);
    }
    if constexpr (Spec::kRoundsWeights) {
      FPX_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i) {
        weight_scales[i / 2][i % 2] =
            ScaledPairs<Spec>::take_part(params[i / 2 % kNTiles][i % 2].scale[i / 2 / kNTiles]);
      }
    }
  }

  FPX_INLINE static void expect_split_k(Barrier arrived, int rank) {
    const int octets = (kOctets - rank + Spec::kSplitK - 1) / Spec::kSplitK;
    arrived.init(1);
    arrived.arrive_and_expect(Spec::kSplitK * octets * kTiles * Spec::kWaves * kLanes * 16);
  }

  // Reduces over the cluster in the order of the ranks, and leaves this block's octets first in
  // `acc`.
  FPX_INLINE void reduce_split_k(Accumulator& acc, u32 area, Barrier arrived) const {
    const auto address = [&](int from, int octet, int tile) {
      const int part = (from * kOwnOctets + octet) * kTiles + tile;
      return area + 16 * (part * Spec::kWaves * kLanes + thread_index());
    };
    wait_for_cluster();  // each block has started
    FPX_UNROLL
    for (int i = 0; i < kOctets * kTiles; ++i) {
      const int octet = i / kTiles;
      const int owner = octet % Spec::kSplitK;
      store_async(map_to_block(owner, address(rank, 0, 0)) +
                      (address(0, octet / Spec::kSplitK, i % kTiles) - address(0, 0, 0)),
                  acc[i % kTiles] + 4 * octet, map_to_block(owner, arrived.address));
    }
    arrived.wait(0);
    FPX_UNROLL
    for (int i = 0; i < kOwnOctets * kTiles; ++i) {
      float* const totals = acc[i % kTiles] + 4 * (i / kTiles);
      FPX_UNROLL
      for (int from = 0; from < Spec::kSplitK; ++from) {
        float part[4];
        load_shared(address(from, i / kTiles, i % kTiles), part);
        FPX_UNROLL
        for (int j = 0; j < 4; ++j) totals[j] = from == 0 ? part[j] : totals[j] + part[j];
      }
    }
  }

  // The token at this index among those that the block owns.
  FPX_INLINE int token(int own) const { return (own / 8 * Spec::kSplitK + rank) * 8 + own % 8; }

  FPX_INLINE u32 own_area(u32 areas) const {
    return areas + first_row / kWarpgroupN * Spec::kAreaBytes;
  }

  FPX_INLINE StagedLowRank<Spec, Block> staged_low_rank(u32 areas) const {
    return {block, own_area(areas)};
  }

  // Of one of the lane's two tokens in the octet. All lanes must call it.
  FPX_INLINE float token_scale(int octet, int index) const {
    if constexpr (!kIsByte<typename Spec::Input>) return 1;
    return shuffle(token_scales[8 * octet / kLanes],
                   8 * octet % kLanes + thread_index() % 4 * 2 + index);
  }

  // The terms have no scales, so the accumulators take theirs first.
  FPX_INLINE void add_low_rank(Accumulator& acc, u32 areas) const {
    FPX_UNROLL
    for (int i = 0; i < 2 * kOwnOctets; ++i) {
      const float of_token = token_scale(i / 2, i % 2);
      FPX_UNROLL
      for (int j = 0; j < 2 * kTiles; ++j) {
        float& sum = acc[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2];
        sum = Block::scaled(sum, params[j / 2 % kNTiles][j % 2].scale[j / 2 / kNTiles], of_token);
      }
    }
    if constexpr (kStagesLowRank) {
      staged_low_rank(areas).add(acc);
    } else {
      add_from_global_memory(acc);
    }
  }

  // An octet of wgmma's accumulator is laid out as that of mma.sync.
  FPX_INLINE void add_from_global_memory(Accumulator& acc) const {
    using Unit = MmaSync<8>;
    const auto acc_of = [&](int tile, int octet) -> Unit::Accumulator& {
      return reinterpret_cast<Unit::Accumulator&>(acc[tile][4 * octet]);
    };
    const auto token_of = [&](int own) { return token(own); };
    const LowRankAdder<Spec, Unit, kOwnOctets, Block, decltype(acc_of), decltype(token_of)> adder{
        block, first_row - Unit::first_row(thread_index() % kLanes), acc_of, token_of};
    adder.add();
  }

  template <int kFirstOctet, int kOctetCount>
  FPX_INLINE void stage(const Accumulator& acc, u32 area) const {
    const int lane_token = thread_index() % 4 * 2;
    const u32 start =
        area + lane_token * Spec::kTokenBytes + first_row % kWarpgroupN * kStagedBytes;
    FPX_UNROLL
    for (int i = 0; i < 2 * kOctetCount; ++i) {
      const int octet = kFirstOctet + i / 2;
      const float of_token = Spec::kHasLowRank ? 1 : token_scale(octet, i % 2);
      FPX_UNROLL
      for (int tile = 0; tile < kNTiles; ++tile) {
        Items<float, 2> outputs;
        FPX_UNROLL
        for (int j = 0; j < 2; ++j) {
          float operands[Block::kOperands];
          FPX_UNROLL
          for (int operand = 0; operand < Block::kOperands; ++operand) {
            operands[operand] = acc[operand * kNTiles + tile][4 * octet + 2 * j + i % 2];
          }
          outputs.of[j] = Block::activate(operands, params[tile][j], of_token);
        }
        const u32 to =
            start + (i / 2 * 8 + i % 2) * Spec::kTokenBytes + tile * kTileN * kStagedBytes;
        if constexpr (kCombines) {
          *shared_pointer<Items<float, 2>>(to) = outputs;
        } else {
          *shared_pointer<u32>(to) = round_to_pair<Value>(outputs.of[0], outputs.of[1]);
        }
      }
    }
  }

  FPX_INLINE static Words<4> unstage(u32 from, const VectorParams& others) {
    if constexpr (!kCombines) return *shared_pointer<Words<4>>(from);
    float staged[kVectorN];
    load_shared(from, staged);
    load_shared(from + 16, staged + 4);
    Words<4> outputs;
    FPX_UNROLL
    for (int i = 0; i < kVectorN; i += 2) {
      outputs.word[i / 2] = round_to_pair<Value>(Block::combine(staged[i], others, i),
                                                 Block::combine(staged[i + 1], others, i + 1));
    }
    return outputs;
  }

  template <int kFirstOctet, int kOctetCount>
  FPX_INLINE void store_pass(const Accumulator& acc, u32 area) const {
    constexpr int kStores = ceil_div(8 * kOctetCount, kTokensAtOnce);
    const int column = thread_index() % kVectors * kVectorN;
    const int row = first_row / kWarpgroupN * kWarpgroupN + column;
    const int last_vector = block.size_n - block.first_row - kVectorN;
    const auto staged_token = [](int store) {
      return store * kTokensAtOnce + thread_index() % kWarpgroupThreads / kVectors;
    };
    // These loads are in flight while the results are staged.
    VectorParams others[kStores];
    FPX_UNROLL
    for (int i = 0; i < kStores; ++i) {
      others[i] = block.template load_token_params<kVectorN>(
          smaller(token(8 * kFirstOctet + staged_token(i)), block.last_token),
          smaller(row, last_vector));
    }
    sync_warpgroup();
    stage<kFirstOctet, kOctetCount>(acc, area);
    sync_warpgroup();
    FPX_UNROLL
    for (int i = 0; i < kStores; ++i) {
      if (8 * kOctetCount % kTokensAtOnce != 0 && staged_token(i) >= 8 * kOctetCount) break;
      const Words<4> outputs =
          unstage(area + staged_token(i) * Spec::kTokenBytes + column * kStagedBytes, others[i]);
      const int own = token(8 * kFirstOctet + staged_token(i));
      if (own <= block.last_token && row <= last_vector)
        *reinterpret_cast<Words<4>*>(block.out(own, row)) = outputs;
    }
  }

  FPX_INLINE void store(const Accumulator& acc, u32 areas) const {
    constexpr int kPassOctets = Spec::kPassM / 8;
    const u32 area = own_area(areas);
    static_for<ceil_div(kOwnOctets, kPassOctets)>([&](auto pass) {
      constexpr int kFirst = decltype(pass)::value * kPassOctets;
      store_pass<kFirst, smaller(+kPassOctets, kOwnOctets - kFirst)>(acc, area);
    });
  }
};

}  // namespace fpx
