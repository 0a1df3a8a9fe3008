// Writes the sources of the kernels that multiply no matrices.
#pragma once

#include "codegen/kernel_source.h"

namespace fpx {

// For `size_n` columns of the output that starts at this segment. With 8-bit activations it takes
// the products of an unscaled GEMM.
KernelSource emit_epilogue(const Problem& problem, std::size_t segment, const Target& target,
                           i64 size_n);

// Its segments are the parts of a token. It throws std::invalid_argument if there is no such
// kernel.
Problem rounding_problem(Dtype dtype, std::span<const i64> widths, InputType type,
                         const Norm& norm);
KernelSource emit_round_tokens(const Problem& problem, const Target& target);

// With 8-bit activations it writes their type. In our layout, one kernel serves every N.
KernelSource emit_dequantize(const Problem& problem, const Target& target);

// The rows of an embedding. One kernel serves every N.
KernelSource emit_gather(const Problem& problem, const Target& target);

// An unscaled fp8 GEMM multiplies each operand by this, so that no product overflows float16.
float gemm_scale(const Problem& problem);

// For Kind::encode, decode or pack. The dtype is that of the values to encode.
KernelSource emit_conversion(Kind conversion, const Format& format, const Target& target,
                             Dtype dtype = Dtype::float32);

// One kernel serves every format with a permutation, so its problem names `any_format`.
KernelSource emit_permute(Dtype dtype, const Target& target);
inline const Format& any_format() { return find_format("int8"); }

}  // namespace fpx
