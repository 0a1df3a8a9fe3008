// Writes the sources of the fused kernels.
#pragma once

#include "codegen/config.h"
#include "codegen/kernel_source.h"
#include "codegen/warpgroup.h"

namespace fpx {

KernelSource emit_small_m(const Problem& problem, const SmallMConfig& config, const Target& target);

KernelSource emit_tiled(const Problem& problem, const TiledConfig& config, const Target& target);

KernelSource emit_warpgroup(const Problem& problem, const WarpgroupConfig& config,
                            const Target& target);

}  // namespace fpx
