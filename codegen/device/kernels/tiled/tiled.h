// The tiled kernel, for an M so large that the matrix unit is the limit.
//
// The waves of a block split its rows and share its activations, which are staged in shared memory.
// So each weight goes to one wave's registers, and is decoded once a block.
//
// Spec::Loop is one of the main loops beside this file. They differ in how the operands arrive.
// Each is made from (arguments, block, k_tiles), and its run(accumulator) leaves shared memory
// free.
#pragma once

#include "codegen/device/gemm/low_rank.h"
#include "codegen/device/kernels/tiled/tile_writer.h"

namespace fpx {

template <class Spec>
FPX_INLINE void multiply_block(const LinearArguments<Spec::kSegments>& args,
                               const TiledBlock<Spec>& block, const Work<Spec>& work,
                               float* partials) {
  WaveAccumulator<Spec> acc;
  typename Spec::Loop(args, block, work.k_tiles()).run(acc);
  acc.convert_to_float();
  const TileWriter<Spec> writer{block, work, partials};
  if constexpr (Spec::kHasLowRank)
    add_low_rank<Spec>(acc, block, writer.wave * writer.kWaveN, work.split == 0);
  if (work.is_split()) {
    writer.write_partial_sums(acc);
  } else {
    writer.write_outputs(acc);
  }
}

template <class Spec>
FPX_INLINE void multiply_tile(const LinearArguments<Spec::kSegments>& args, const Work<Spec>& work,
                              float* partials) {
  pdl_wait();
  // With a later trigger, the next kernel's blocks could crowd onto the units that finish first.
  pdl_trigger();
  const TiledBlock<Spec> block(args, work.n_block, work.m_block);
  multiply_block<Spec>(args, block, work, partials);
}

template <class Spec>
FPX_INLINE void tiled(const LinearArguments<Spec::kSegments>& args) {
  multiply_tile<Spec>(args, Work<Spec>(args.size_m, block_x(), block_count()), nullptr);
}

template <class Spec>
FPX_INLINE void tiled(const SplitKArguments<Spec::kSegments>& args) {
  // The second launch has only the blocks of the split tiles.
  const u32 index = block_x() + (args.is_reduction != 0 ? args.whole_tiles : 0);
  const Work<Spec> work(args.linear.size_m, index, args.whole_tiles);
  if (args.is_reduction != 0) {
    pdl_wait();
    pdl_trigger();
    const TiledBlock<Spec> block(args.linear, work.n_block, work.m_block);
    TileWriter<Spec>{block, work, args.partials}.reduce_splits();
  } else {
    multiply_tile<Spec>(args.linear, work, args.partials);
  }
}

}  // namespace fpx
