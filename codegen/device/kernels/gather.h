// An embedding: dequantizes the rows of a packed weight that a list of indices names.
//
// A block takes 16 tokens and one tile of K. It works as the dequantize kernel does, but each of
// its rows comes from another tile.
#pragma once

#include "codegen/device/kernels/dequantize.h"

namespace fpx {

template <class Spec>
FPX_INLINE void gather(const GatherArguments& args) {
  using Steps = Dequantize<Spec>;
  const int thread = thread_index();
  const int k_tile = static_cast<u32>(block_x()) % Steps::kKTiles;
  const i64 first_token = i64{static_cast<u32>(block_x()) / Steps::kKTiles} * kTileN;
  const int tokens = static_cast<int>(smaller(args.size_m - first_token, i64{kTileN}));
  pdl_wait();

  const int token = thread / kQuarters;
  u8* const shared = shared_memory();
  if (token < tokens) {
    const i64 row = args.indices[first_token + token];
    if (row < 0 || row >= args.size_n) {
      stop_kernel("an index is out of range for the quantized embedding");
    } else {
      Steps::decode_chunk(
          args.codes + (row / kTileN * Steps::kKTiles + k_tile) * Spec::layout().tile_bytes(),
          thread % kQuarters, static_cast<int>(row % kTileN), args.scales[row],
          reinterpret_cast<typename Steps::Pair*>(shared + token * Spec::kRowBytes));
    }
  }
  sync_block();
  Steps::store_tile(shared, thread, tokens, k_tile * kTileK,
                    static_cast<typename Spec::Value*>(args.out) + first_token * Spec::kK);
}

}  // namespace fpx
