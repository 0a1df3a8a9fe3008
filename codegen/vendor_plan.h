// The plans that dequantize for the vendor's GEMM.
#pragma once

#include <optional>
#include <vector>

#include "codegen/plan.h"

namespace fpx {

// The most rows of weights that are dense at one time. A GEMM of this many fills any GPU.
constexpr i64 kMaxDenseRows = 32768;

// The 8-bit GEMMs that are worth a try, the best first. None with 16-bit activations.
std::vector<VendorGemm> eight_bit_gemms(const Problem& problem, const Target& target, i64 size_m);

// The GEMM that is likely to be faster than every fused kernel, if one is.
std::optional<VendorGemm> leading_gemm(const Problem& problem, const Target& target, i64 size_m);

PlanSource vendor_plan(const Problem& problem, VendorGemm gemm, const Target& target);

}  // namespace fpx
