// Rounds packed weights of any format to packed weights of the 8-bit activations' type, on any GPU.
//
// A block takes a few whole rows, and reads them twice: for their peaks, and then from the cache
// for their codes. A thread takes one row of a tile, so it decodes each block scale once and
// rotates without other lanes.
#pragma once

#include "codegen/device/common/requantizing.h"
#include "codegen/device/weights/float_decoder.h"
#include "codegen/device/weights/step_encoder.h"

namespace fpx {

// One row of a tile, in a thread's registers.
template <class Spec>
struct TileRow {
  static constexpr int kGroupSteps = Spec::layout().group_size / kStepK;
  static constexpr u32 kHalves = 0x10001U;

  Chunks<Spec, 1> quarters[kQuarters];
  GroupParams<Spec, 1> params;
  float row_scale;
  int steps;  // that start before K

  template <Reuse kReuse>
  FPX_INLINE void load(const u8* tile, int row) {
    FPX_UNROLL
    for (int i = 0; i < kQuarters; ++i) quarters[i].template load<kReuse>({tile, 0}, 0, row, i);
    params.template load<kReuse>({tile, 0}, row);
  }

  template <int kStep>
  FPX_INLINE bool has() const {
    return Spec::kK % kTileK == 0 || kStep * kStepK < Spec::kK % kTileK || kStep < steps;
  }

  // The weights that are to be rounded, in the order of k.
  template <int kStep>
  FPX_INLINE void decode(float (&values)[kStepK]) const {
    const Scaling scaling = scaling_of<kStep>(params, row_scale);
    FPX_UNROLL
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      const u32 quad = quarters[quarter].template quad<kStep>(0);
      static_for<4>([&](auto byte) {
        constexpr int kByte = decltype(byte)::value;
        values[k_in_step(quarter, kByte)] = scaling.weight(decode_byte<Spec, kByte>(quad));
      });
    }
    if constexpr (is_rotated(Spec::rounded())) rotate(values);
  }

  FPX_INLINE u32 peak_of_values() const {
    u32 peak = 0;
    static_for<kSteps>([&](auto step) {
      if (!has<decltype(step)::value>()) return;
      float values[kStepK];
      decode<decltype(step)::value>(values);
      FPX_UNROLL
      for (const float value : values) peak = larger(peak, magnitude_bits(value));
    });
    return peak;
  }

  // A group's largest weight has its largest or its smallest code, so only those are decoded.
  // kFlips is 0 for the largest, and all ones for the smallest. Of floats it takes the magnitudes.
  template <int kFirstStep, u32 kFlips>
  FPX_INLINE u32 peak_of_extreme_code() const {
    constexpr u32 kSign = Spec::layout().element.is_integer() ? 0 : 0x80;
    constexpr u32 kMask = (byte_mask(Spec::layout().element) & ~kSign) * kHalves;
    u32 pair = 0;
    static_for<kFirstStep + kGroupSteps, kFirstStep>([&](auto step) {
      if (!has<decltype(step)::value>()) return;
      FPX_UNROLL
      for (int quarter = 0; quarter < kQuarters; ++quarter) {
        const u32 quad = quarters[quarter].template quad<decltype(step)::value>(0) ^ kFlips;
        pair = larger_shorts(pair, larger_shorts(quad & kMask, quad >> 8 & kMask));
      }
    });
    const u32 byte = larger_shorts(pair, pair >> 16) ^ kFlips;
    const float value = decode_byte<Spec, 0>(byte);
    return magnitude_bits(scaling_of<kFirstStep>(params, row_scale).weight(value));
  }

  // The bits of the largest magnitude, which are a NaN's if there is one.
  FPX_INLINE u32 peak() const {
    // A "fnuz" NaN has the magnitude of 0, and a table need not be in order.
    if constexpr (is_rotated(Spec::rounded()) || Spec::layout().element.is_table() ||
                  Spec::layout().element.encoding == Encoding::unsigned_zero) {
      return peak_of_values();
    } else {
      u32 peak = 0;
      static_for<Spec::layout().groups()>([&](auto group) {
        constexpr int kStep = decltype(group)::value * kGroupSteps;
        if (!has<kStep>()) return;
        peak = larger(peak, peak_of_extreme_code<kStep, 0>());
        if constexpr (Spec::layout().element.is_integer()) {
          peak = larger(peak, peak_of_extreme_code<kStep, ~0U>());
        }
      });
      return peak;
    }
  }
};

template <class Spec>
struct Requantize {
  static constexpr int kKTiles = ceil_div(Spec::kK, kTileK);
  static constexpr int kRows = Spec::kBlockN;
  static constexpr int kRowThreads = Spec::kThreads / kRows;
  static constexpr u32 kZeros = code_to_byte(Spec::rounded(), 0) * kEachByte;

  FPX_INLINE static constexpr Layout out_layout() { return {Spec::rounded()}; }

  FPX_INLINE static u32 largest_of_row(u32 peak) {
    u32* const peaks = reinterpret_cast<u32*>(shared_memory());
    peaks[thread_index()] = peak;
    sync_block();
    FPX_UNROLL
    for (int i = 0; i < kRowThreads; ++i) {
      peak = larger(peak, peaks[i * kRows + thread_index() % kRows]);
    }
    return peak;
  }

  // With 8 bits, a chunk's words are its quads, and those of two steps are stored together.
  FPX_INLINE static void write(const TileRow<Spec>& from, float inverse, u8* tile, int row) {
    static_for<kSteps / 2>([&](auto pair) {
      constexpr int kFirst = 2 * decltype(pair)::value;
      Words<2> words[kQuarters];
      static_for<kFirst + 2, kFirst>([&](auto step) {
        constexpr int kStep = decltype(step)::value;
        float values[kStepK];
        from.template decode<kStep>(values);
        const Words<4> quads = encode_step(Spec::rounded(), values, inverse);
        FPX_UNROLL
        for (int i = 0; i < kQuarters; ++i) {
          words[i].word[kStep % 2] = (from.template has<kStep>() ? quads.word[i] : 0) ^ kZeros;
        }
      });
      FPX_UNROLL
      for (int i = 0; i < kQuarters; ++i) store(tile, i, row, kFirst, words[i]);
    });
  }

  FPX_INLINE static void store(u8* tile, int quarter, int row, int step, Words<2> words) {
    u8* const to = tile + out_layout().word_offset(chunk_index(quarter, row), step);
    *reinterpret_cast<Words<2>*>(to) = words;
  }

  FPX_INLINE static void run(const RequantizeArguments& args) {
    const WeightToRequantize& weight = args.weights[block_y()];
    const i64 first_tile = i64{block_x()} * kRows / kTileN * kKTiles;
    const int row = block_x() * kRows + thread_index() % kRows;
    if (row / kTileN * kTileN >= weight.size_n) return;  // the grid suits the tallest weight
    const bool exists = row < weight.size_n;
    const int own_tile = thread_index() / kRows;
    const auto packed = [&](int k_tile) FPX_LAMBDA {
      return weight.codes + (first_tile + k_tile) * Spec::layout().tile_bytes();
    };
    if (row % kTileN == 0 && own_tile < kKTiles) {
      prefetch_to_l2(packed(own_tile), Spec::layout().tile_bytes());
    }
    pdl_wait();
    pdl_trigger();

    const SplitScale old = SplitScale::of(exists ? weight.scales[row] : 0);
    TileRow<Spec> part;
    part.row_scale = old.power;
    u32 peak = 0;
    for (int k_tile = own_tile; exists && k_tile < kKTiles; k_tile += kRowThreads) {
      part.steps = Spec::kK / kStepK - k_tile * kSteps;
      part.template load<Reuse::some>(packed(k_tile), row % kTileN);
      peak = larger(peak, part.peak());
    }
    const RowRounding rounding = RowRounding::of(Spec::rounded(), old, largest_of_row(peak));
    if (exists && own_tile == 0) weight.out_scales[row] = rounding.scale;

    for (int k_tile = own_tile; k_tile < kKTiles; k_tile += kRowThreads) {
      u8* const tile = weight.out_codes + (first_tile + k_tile) * out_layout().tile_bytes();
      if (exists) {
        part.steps = Spec::kK / kStepK - k_tile * kSteps;
        part.template load<Reuse::none>(packed(k_tile), row % kTileN);
        write(part, rounding.inverse, tile, row % kTileN);
      } else {
        for (int i = 0; i < kQuarters * kSteps; i += 2) {
          store(tile, i / kSteps, row % kTileN, i % kSteps, {{kZeros, kZeros}});
        }
      }
    }
  }
};

template <class Spec>
FPX_INLINE void requantize(const RequantizeArguments& args) {
  Requantize<Spec>::run(args);
}

}  // namespace fpx
