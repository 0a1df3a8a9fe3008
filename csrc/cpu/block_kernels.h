// The CPU's inner loops, built once for each instruction set. They work on a block: two tiles of
// a weight, decoded to float32 as [kTileDepth][kBlockRows], which stays in L1.
#pragma once

#include <cstddef>

#include "codegen/device/layout.h"

namespace fpx::cpu {

constexpr int kBlockRows = 2 * kTileRows;

struct BlockKernels {
  const char* name;

  // Writes 16 adjacent columns of a block. `format` is an index in kFormats.
  void (*decode)(std::size_t format, const u8* tile, const float* row_scales, float* block);

  // sums[tokens][kBlockRows] += x[tokens][kTileDepth] * block
  void (*multiply)(const float* block, const float* x, int tokens, float* sums);
};

extern const BlockKernels kPortableKernels;
extern const BlockKernels kAvx2Kernels;
extern const BlockKernels kAvx512Kernels;

}  // namespace fpx::cpu
