// The tiled kernel for a mixture of experts. In place of a block of tokens it takes a tile of one
// expert's pairs.
//
// An expert's last tile is half empty on average, and many experts have no other. So the kernel has
// a main loop for each multiple of Spec::kTailM tokens, and a block runs the shortest that will do.
#pragma once

#include "codegen/device/gemm/expert_block.h"
#include "codegen/device/kernels/tiled/tiled.h"

namespace fpx {

template <class Part, class Spec>
struct WithSpec;
template <template <class> class Part, class Old, class Spec>
struct WithSpec<Part<Old>, Spec> {
  using Type = Part<Spec>;
};

// The same kernel, in the same shared memory, for fewer tokens.
template <class Spec, int kTokens>
struct Shorter : Spec {
  static constexpr int kBlockM = kTokens;
  static constexpr int kPassM = smaller(+Spec::kPassM, kTokens & -kTokens);
  template <int kBlockN>
  using Block = ExpertBlock<Shorter, kBlockN>;
  using Weights = typename WithSpec<typename Spec::Weights, Shorter>::Type;
  using Loop = typename WithSpec<typename Spec::Loop, Shorter>::Type;
};

template <class Spec>
FPX_INLINE void tiled(const ExpertsArguments<Spec::kSegments>& args) {
  pdl_wait();
  pdl_trigger();
  const auto pairs = ExpertPairs<Spec>::of_tile(args.routing, u32(block_x()) / Spec::kNBlocks);
  const int n_block = u32(block_x()) % Spec::kNBlocks;
  if (!pairs.has_products()) {
    constexpr int kBlockN = Spec::kWaves * Spec::kNTiles * kTileN;
    return pairs.template write_zeros<kBlockN>(args.linear.segment[0].out, n_block);
  }
  static_for<Spec::kBlockM / Spec::kTailM>([&](auto index) {
    constexpr int kIndex = decltype(index)::value;
    using Own = Shorter<Spec, (kIndex + 1) * Spec::kTailM>;
    if ((pairs.tile.count - 1) / Spec::kTailM != kIndex) return;
    multiply_block<Own>(args.linear, {args, n_block, pairs.tile}, Work<Own>(n_block), nullptr);
  });
}

}  // namespace fpx
