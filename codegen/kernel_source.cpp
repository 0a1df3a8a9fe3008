#include "codegen/kernel_source.h"

#include <array>

namespace fpx {

std::string_view name_of(Kind kind) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"small_m", "tiled", "warpgroup", "vendor_gemm", "scalar", "expert_by_expert", "sort_pairs",
       "sum_slots", "epilogue", "round_tokens", "dequantize", "gather", "requantize", "encode",
       "decode", "pack", "permute"});
  return kNames.at(static_cast<std::size_t>(kind));
}

}  // namespace fpx
