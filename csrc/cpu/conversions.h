// Encode, decode and pack on the CPU, over a range of elements or of tiles.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/common/permutation.h"
#include "codegen/format.h"

namespace fpx::cpu {

void encode(const Format& format, Dtype dtype, const CastArguments& arguments, i64 first, i64 end);
void decode(const Format& format, const CastArguments& arguments, i64 first, i64 end);
void pack(const Format& format, const PackArguments& arguments, i64 first_tile, i64 end_tile);
void permute(Dtype dtype, const PermuteArguments& arguments, i64 first_row, i64 end_row);

}  // namespace fpx::cpu
