// The CPU's inner loops, built once for each instruction set. They work on a block: two tiles of
// a weight, decoded to float32 as [kTileK][kBlockN], which stays in L1.
#pragma once

#include "codegen/device/common/layout.h"

namespace fpx::cpu {

constexpr int kBlockN = 2 * kTileN;

// A tile's scales and zeros, as [group][row]. A weight is
// ((value - zero point) * block scale + offset) * row scale.
struct TileScaling {
  int groups;
  ZeroKind zero_kind;  // only integers have one
  TableValues table;
  float row_scales[kTileN];
  float block_scales[kSteps][kTileN];
  float zero_points[kSteps][kTileN];
  float offsets[kSteps][kTileN];
};

struct ElementKernels {
  // Writes 16 adjacent columns of a block.
  void (*decode)(const u8* tile, const TileScaling& scaling, float* block);

  // sums[kTileN] += tile * x[kTileK], with no block. Null where there is no such kernel.
  using Dot = void (*)(const u8* tile, const TileScaling& scaling, const float* x, float* sums);
  Dot one_group_dot;
  Dot grouped_dot;
};

struct BlockKernels {
  const char* name;
  const ElementKernels* elements;  // in the order of kElements

  // sums[tokens][kBlockN] += x[tokens][kTileK] * block
  void (*multiply)(const float* block, const float* x, int tokens, float* sums);
};

extern const BlockKernels kPortableKernels;
extern const BlockKernels kAvx2Kernels;
extern const BlockKernels kAvx512Kernels;

}  // namespace fpx::cpu
