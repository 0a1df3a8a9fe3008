// Sorts the pairs by expert and cuts them into tiles, in one launch and with no atomics.
//
// Block e reads the whole index. It counts the pairs of earlier experts, which gives the place of
// its own, and then writes those. The last block takes the pairs with no expert.
#pragma once

#include "codegen/device/common/layout.h"
#include "codegen/device/common/routing.h"

namespace fpx {

template <class Spec>
struct SortPairs {
  static constexpr int kWaves = Spec::kThreads / kLanes;
  static constexpr int kBatch = 8;  // the loads that a thread has in flight

  struct Sums {
    int before;  // of the earlier threads
    int all;
  };

  // Calls visit(pair, expert) for each of the thread's pairs.
  template <class Visit>
  FPX_INLINE static void for_own_pairs(const Routing& routing, Visit visit) {
    const int pairs = static_cast<int>(routing.pairs);
    for (int first = thread_index(); first < pairs; first += kBatch * Spec::kThreads) {
      i64 numbers[kBatch];
      FPX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        numbers[i] = routing.index[smaller(first + i * Spec::kThreads, pairs - 1)];
      }
      FPX_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int pair = first + i * Spec::kThreads;
        if (pair < pairs) visit(pair, expert_or_none(numbers[i], routing.experts));
      }
    }
  }

  FPX_INLINE static Sums add_up(int count, int* of_wave) {
    const int lane = thread_index() % kLanes;
    int so_far = count;
    FPX_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const int other = as_bits(shuffle(as_float(so_far), larger(lane - distance, 0)));
      so_far += lane >= distance ? other : 0;
    }
    if (lane == kLanes - 1) of_wave[thread_index() / kLanes] = so_far;
    sync_block();
    Sums sums{so_far - count, 0};
    FPX_UNROLL
    for (int wave = 0; wave < kWaves; ++wave) {
      sums.before += wave < thread_index() / kLanes ? of_wave[wave] : 0;
      sums.all += of_wave[wave];
    }
    return sums;
  }

  FPX_INLINE static void write_tiles(const Routing& routing, int expert, int first, int count) {
    const int block_m = static_cast<int>(routing.block_m);
    const i64 start = first_tile_of(expert, first, block_m);
    const i64 tiles = first_tile_of(expert + 1, first + count, block_m) - start;
    for (int i = thread_index(); i < tiles; i += Spec::kThreads) {
      routing.tiles[start + i] = {expert, first + i * block_m,
                                  larger(smaller(count - i * block_m, block_m), 0)};
    }
  }

  FPX_INLINE static void run(const Routing& routing) {
    const int own = block_x();
    int earlier = 0;
    int count = 0;
    for_own_pairs(routing, [&](int, int expert) FPX_LAMBDA {
      earlier += expert < own;
      count += expert == own;
    });
    int* const shared = reinterpret_cast<int*>(shared_memory());
    const int first = add_up(earlier, shared).all;
    const Sums counts = add_up(count, shared + kWaves);
    write_tiles(routing, own, first, counts.all);
    if (count == 0) return;
    int place = first + counts.before;
    for_own_pairs(routing, [&](int pair, int expert) FPX_LAMBDA {
      if (expert == own) routing.order[place++] = pair;
    });
  }
};

template <class Spec>
FPX_INLINE void sort_pairs(const Routing& routing) {
  pdl_wait();
  pdl_trigger();
  SortPairs<Spec>::run(routing);
}

}  // namespace fpx
