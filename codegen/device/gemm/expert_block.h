// The OutputBlock of a grouped kernel. Its tokens are scattered over x and over the output.
#pragma once

#include "codegen/device/gemm/expert_pairs.h"
#include "codegen/device/gemm/output_block.h"

namespace fpx {

template <class Spec, int kBlockN>
struct ExpertBlock : OutputBlock<Spec, kBlockN> {
  using Base = OutputBlock<Spec, kBlockN>;
  using Value = typename Spec::Value;

  template <int kCount>
  struct TokenParams : Base::template TokenParams<kCount> {
    int pair;
  };

  const ExpertPairs<Spec> pairs;

  FPX_INLINE ExpertBlock(const ExpertsArguments<Spec::kSegments>& args, int n_block, PairTile tile)
      : Base(args.linear, n_block, 0), pairs{args.routing, tile} {
    this->last_token = tile.count - 1;
    FPX_UNROLL
    for (Segment& own : this->segment) own = pairs.moved(own);
  }

  FPX_INLINE int x_row(int token) const { return pairs.x_row(token); }

  template <int kCount>
  FPX_INLINE TokenParams<kCount> load_token_params(int token, int row) const {
    return {Base::template load_token_params<kCount>(token, row), pairs.pair(token)};
  }

  template <int kCount>
  FPX_INLINE Value* out(int, int row, const TokenParams<kCount>& token) const {
    return Base::out(token.pair, row);
  }
};

}  // namespace fpx
