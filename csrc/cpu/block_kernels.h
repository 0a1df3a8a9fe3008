// The CPU's inner loops, built once for each instruction set. They work on a block: two tiles of
// a weight, decoded to float32 as [kTileDepth][kBlockRows], which stays in L1.
#pragma once

#include "codegen/device/layout.h"

namespace fpx::cpu {

constexpr int kBlockRows = 2 * kTileRows;

struct FormatKernels {
  // Writes 16 adjacent columns of a block.
  void (*decode)(const u8* tile, const float* row_scales, float* block);

  // sums[kTileRows] += tile * x[kTileDepth], with no block. Null where there is no such kernel.
  void (*dot)(const u8* tile, const float* row_scales, const float* x, float* sums);
};

struct BlockKernels {
  const char* name;
  const FormatKernels* formats;  // in the order of kFormats

  // sums[tokens][kBlockRows] += x[tokens][kTileDepth] * block
  void (*multiply)(const float* block, const float* x, int tokens, float* sums);
};

extern const BlockKernels kPortableKernels;
extern const BlockKernels kAvx2Kernels;
extern const BlockKernels kAvx512Kernels;

}  // namespace fpx::cpu
