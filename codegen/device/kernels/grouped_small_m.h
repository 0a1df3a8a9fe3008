// The small-M kernel for a mixture of experts. In place of a block of tokens it takes a tile of one
// expert's pairs, or a single pair, which needs no sort.
#pragma once

#include "codegen/device/gemm/expert_block.h"
#include "codegen/device/kernels/small_m.h"

namespace fpx {

// A kernel with a row of x for each pair follows another that had the same routing. So under PDL
// the index is most likely there already, and a stale one only wastes the prefetch.
template <class Spec>
FPX_INLINE void prefetch_expert(const ExpertsArguments<Spec::kSegments>& args, int n_block,
                                int pair) {
  using Kernel = SmallM<Spec>;
  const Routing& routing = args.routing;
  if (routing.pairs_per_row != 1) return;
  const volatile i64* const index = routing.index;
  const int expert = expert_or_none(index[pair], routing.experts);
  const Kernel kernel(args.linear, {args, n_block, {expert, pair, 1}});
  constexpr int kIterations = smaller(+Kernel::kIterations, 4);
  if (expert < routing.experts && kernel.lane < kIterations) kernel.prefetch_weights(kernel.lane);
}

template <class Spec>
FPX_INLINE void small_m(const ExpertsArguments<Spec::kSegments>& args) {
  using Kernel = SmallM<Spec>;
  const SplitK<Spec, Kernel::kBlockN> place(nullptr);
  if constexpr (FPX_HAS_PDL && !needs_sort(Spec::kBlockM)) {
    prefetch_expert<Spec>(args, place.n_block, place.m_block);
  }
  pdl_wait();
  const auto pairs = ExpertPairs<Spec>::of_tile(args.routing, place.m_block);
  if (pairs.has_products()) {
    Kernel(args.linear, {args, place.n_block, pairs.tile}).run();
  } else {
    pairs.template write_zeros<Kernel::kBlockN>(args.linear.segment[0].out, place.n_block);
  }
}

}  // namespace fpx
