// Writes the sources of the kernels that multiply no matrices.
#pragma once

#include "codegen/kernel_source.h"

namespace fpx {

// For the output that starts at this segment.
KernelSource emit_epilogue(const Problem& problem, std::size_t segment, const Target& target);

KernelSource emit_dequantize(const Problem& problem, std::size_t segment, const Target& target);

// For Kind::encode, decode or pack. The dtype is that of the values to encode.
KernelSource emit_conversion(Kind conversion, const Format& format, const Target& target,
                             Dtype dtype = Dtype::float32);

}  // namespace fpx
