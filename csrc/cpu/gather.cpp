#include "csrc/cpu/gather.h"

#include <algorithm>
#include <array>

namespace fpx::cpu {

void dequantize_row(const Weight& weight, i64 row, float* out) {
  // A block has two tiles, and a weight that ends with this row has nothing in the second.
  Weight shortened = weight;
  shortened.size_n = row + 1;
  alignas(64) std::array<float, i64{kTileK} * kBlockN> block;
  for (i64 k = 0; k < weight.size_k; k += kTileK) {
    decode_block(shortened, row - row % kTileN, k, block.data());
    for (i64 i = 0; i < std::min<i64>(kTileK, weight.size_k - k); ++i) {
      out[k + i] = block[i * kBlockN + row % kTileN];
    }
  }
}

}  // namespace fpx::cpu
