// Expands packed weights to one dense matrix for the vendor's GEMM, on any GPU. For 8-bit
// activations the matrix has their type and their order of k, and the rows' scales stay apart.
//
// A block takes one tile. A thread decodes one chunk into shared memory, and the tile leaves in
// whole rows.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/common/dtypes.h"
#include "codegen/device/weights/byte_decoder.h"
#include "codegen/device/weights/float_decoder.h"

namespace fpx {

template <class Spec>
struct Dequantize {
  using Value = typename Spec::Value;
  using Dense = typename Spec::Input;
  using Arguments = DequantizeArguments<Spec::kWeights>;
  struct alignas(2 * sizeof(Value)) Pair {
    Value low, high;
  };

  static constexpr int kKTiles = ceil_div(Spec::kK, kTileK);
  static constexpr int kStoreK = 16 / sizeof(Dense);

  FPX_INLINE static void decode_chunk(const u8* tile, int quarter, int row, float row_scale,
                                      Pair* out) {
    Chunks<Spec, 1> chunk;
    GroupParams<Spec, 1> params;
    chunk.template load<Reuse::none>({tile, 0}, quarter, row);
    params.template load<Reuse::none>({tile, 0}, row);
    static_for<kSteps>([&](auto step) {
      constexpr int kStep = decltype(step)::value;
      const Scaling scaling = scaling_of<kStep>(params, row_scale);
      const u32 quad = chunk.template quad<kStep>(0);
      static_for<2>([&](auto half) {
        constexpr int kHalf = decltype(half)::value;
        out[(kStep * kStepK + k_in_step(quarter, kHalf)) / 2] = {
            round_to<Value>(scaling.weight(decode_byte<Spec, kHalf>(quad))),
            round_to<Value>(scaling.weight(decode_byte<Spec, kHalf + 2>(quad)))};
      });
    });
  }

  FPX_INLINE static void decode_chunk_to_bytes(const u8* tile, int quarter, int row, u32* out) {
    Chunks<Spec, 1> chunk;
    chunk.template load<Reuse::none>({tile, 0}, quarter, row);
    static_for<kSteps>([&](auto step) {
      constexpr int kStep = decltype(step)::value;
      out[kStep * kQuarters + quarter] = ByteDecoder<Spec>::decode(chunk.template quad<kStep>(0));
    });
  }

  // `out` is the tile's first row, and only `size_n` rows from there on exist.
  FPX_INLINE static void store_tile(const u8* shared, int thread, int size_n, int first_k,
                                    Dense* out) {
    constexpr int kStoresPerRow = kTileK / kStoreK;
    FPX_UNROLL
    for (int pass = 0; pass < kTileN * kStoresPerRow / kChunks; ++pass) {
      const int row = (pass * kChunks + thread) / kStoresPerRow;
      const int column = thread % kStoresPerRow * kStoreK;
      const int k = first_k + column;
      if (row >= size_n || k >= Spec::kK) continue;
      const Dense* const from =
          reinterpret_cast<const Dense*>(shared + row * Spec::kRowBytes) + column;
      Dense* const to = out + i64{row} * Spec::kK + k;
      if constexpr (Spec::kK % kStoreK == 0) {
        *reinterpret_cast<Words<4>*>(to) = *reinterpret_cast<const Words<4>*>(from);
      } else {
        for (int i = 0; i < smaller(+kStoreK, Spec::kK - k); ++i) to[i] = from[i];
      }
    }
  }

  FPX_INLINE static void run(const Arguments& args) {
    const RowsToDequantize& rows = args.rows[Spec::kWeights == 1 ? 0 : block_y()];
    const int thread = thread_index();
    const int k_tile = static_cast<u32>(block_x()) % kKTiles;
    const int first_row = static_cast<u32>(block_x()) / kKTiles * kTileN;
    const int size_n = static_cast<int>(rows.size_n) - first_row;
    if (size_n <= 0) return;  // the grid suits the tallest weight
    const i64 weight_row = rows.first_row + first_row;
    const u8* const packed =
        rows.weight.codes + (weight_row / kTileN * kKTiles + k_tile) * Spec::layout().tile_bytes();
    if (thread == 0) prefetch_to_l2(packed, Spec::layout().tile_bytes());
    pdl_wait();

    // Neighbouring threads take the quarters of one row, which lie in different banks.
    const int row = thread / kQuarters;
    const int quarter = thread % kQuarters;
    u8* const shared = shared_memory();
    const float* const scale = static_cast<const float*>(rows.weight.scales) + weight_row + row;
    if (row < size_n) {
      u8* const to = shared + row * Spec::kRowBytes;
      if constexpr (kIsByte<Dense>) {
        decode_chunk_to_bytes(packed, quarter, row, reinterpret_cast<u32*>(to));
      } else {
        decode_chunk(packed, quarter, row, *scale, reinterpret_cast<Pair*>(to));
      }
    }
    sync_block();
    store_tile(shared, thread, size_n, k_tile * kTileK,
               static_cast<Dense*>(args.out) + (rows.place + first_row) * Spec::kK);

    if (k_tile != 0 || quarter != 0 || row >= size_n) return;
    args.template copy_bias<Value>(rows, first_row + row);
    if constexpr (kIsByte<Dense>) {
      const i64 place = rows.place + first_row + row;
      args.scales[place] = *scale * power_of_two(-ByteDecoder<Spec>::kExponent);
      if (place == 0) *args.gemm_scale = power_of_two(Spec::kGemmExponent);
    }
  }
};

template <class Spec>
FPX_INLINE void dequantize(const DequantizeArguments<Spec::kWeights>& args) {
  Dequantize<Spec>::run(args);
}

}  // namespace fpx
