// A weight tile in shared memory, which holds more loads in flight than registers can. One wave
// copies it in whole cache lines, and the wave that multiplies it reads its lanes' chunks.
#pragma once

#include "codegen/device/arch/nvidia/cp_async.h"
#include "codegen/device/weights/own_tile.h"

namespace fpx {

template <class Spec>
struct SharedTile {
  static constexpr int kLineBytes = 128;
  static constexpr int kWaveBytes = 16 * kLanes;
  static constexpr int kUsedBytes = Spec::layout().tile_bytes();
  static constexpr int kCodeBytes = Spec::layout().scales_offset(0);
  static constexpr int kBytes = ceil_div(kUsedBytes, kLineBytes) * kLineBytes;

  // The quarters of a row are a line apart, and would have bank conflicts.
  FPX_INLINE static u32 swizzled(u32 offset) { return offset ^ offset / kLineBytes % 4 * 32; }

  // `from` is the lane's first 16 bytes, and the tile goes kOffset bytes after `to`.
  template <int kOffset>
  FPX_INLINE static void start_copy(u32 to, const u8* from, u32 lane) {
    static_for<ceil_div(kUsedBytes, kWaveBytes)>([&](auto pass) {
      constexpr int kFirst = decltype(pass)::value * kWaveBytes;
      const auto is_before = [&](int end) {
        return kFirst + kWaveBytes <= end || int(16 * lane) < end - kFirst;
      };
      const u32 place =
          kFirst < kCodeBytes && is_before(kCodeBytes) ? swizzled(16 * lane) : 16 * lane;
      cp_async<kOffset + kFirst, kFirst>(to + place, from, is_before(kUsedBytes));
    });
  }

  template <class Scales>
  FPX_INLINE static void read_scales(Scales& scales, u32 from, int row) {
    if constexpr (Scales::kRowBytes == 1 && !Scales::kSharesWord) {
      scales.words[0] = *shared_pointer<const u16>(from + row);
    } else if constexpr (Scales::kRowBytes != 0) {
      FPX_UNROLL
      for (int first = 0; first < Scales::kWords; first += Scales::kLoadWords) {
        load_shared<Scales::kLoadWords>(from + Scales::offset(row) + 4 * first,
                                        scales.words + first);
      }
    }
  }

  FPX_INLINE static PackedTile<Spec> read(u32 from, u32 lane) {
    constexpr int kBits = Spec::layout().element.bits();
    const int row = Mma::first_row(lane);
    const int chunk = chunk_index(Mma::first_quarter(lane), row);
    PackedTile<Spec> tile;
    static_for<(kBits + 1) / 2>([&](auto word_pair) {
      constexpr int kFirst = 2 * decltype(word_pair)::value;
      constexpr int kCount = smaller(2, kBits - kFirst);
      u32 words[2 * kCount];
      load_shared<2 * kCount>(
          from + swizzled(4 * kCount * chunk) + Spec::layout().word_offset(0, kFirst), words);
      FPX_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        tile.quarters[0].words[i / kCount][kFirst + i % kCount] = words[i];
      }
    });
    read_scales(tile.params.scales, from + Spec::layout().scales_offset(0), row);
    read_scales(tile.params.zeros, from + Spec::layout().zeros_offset(0), row);
    tile.params.decode_nested();
    return tile;
  }
};

}  // namespace fpx
