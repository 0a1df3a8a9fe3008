// The scales of bitsandbytes' double quantization. The host and the kernels share them.
//
// A group's scale is level * |peak - mean| + mean in float32. bitsandbytes stores that difference,
// but the peak is one of the original weights, so it takes half the bits.
#pragma once

#include "codegen/device/common/scaling.h"

namespace fpx {

constexpr int kLevels = 128;

// The positive half of bitsandbytes' dynamic map, with the same roundings. A decade is cut into
// twice as many parts as the one below, and a level is the middle of a part.
FPX_INLINE constexpr float level_at(u32 index) {
  constexpr float kDecades[] = {1, 1e-1F, 1e-2F, 1e-3F, 1e-4F, 1e-5F, 1e-6F};
  float decade = 1;
  u32 width = 1;  // of a part, in 64ths
  FPX_UNROLL
  for (int i = 1; i < 7; ++i) {
    const bool is_lower = index + 1 < 128U >> i;
    decade = is_lower ? kDecades[i] : decade;
    width = is_lower ? 1U << i : width;
  }
  // In this unit, float32's 0.1 and a 64th of its 0.9 are whole numbers.
  constexpr u32 kOne = 1 << 29;
  constexpr auto kTenth = static_cast<u32>(0.1F * kOne);
  constexpr auto kStep = static_cast<u32>(0.9F * kOne) / 64;
  const auto edge = [](u32 at) FPX_LAMBDA {
    return static_cast<float>(at < 32 ? kTenth + at * kStep : kOne - (64 - at) * kStep);
  };
  const u32 start = (index + 1) * width - 64;
  return index == kLevels - 1 ? 1 : (edge(start) + edge(start + width)) * (0.5F / kOne * decade);
}

struct Levels {
  float of[kLevels];
};

FPX_INLINE constexpr Levels make_levels() {
  Levels levels{};
  for (u32 index = 0; index < kLevels; ++index) levels.of[index] = level_at(index);
  return levels;
}

FPX_INLINE float load_level(u32 index) {
  static constexpr Levels kTable = make_levels();
  return kTable.of[index % kLevels];
}

// A row's record has its float16 peak and then a byte for each group: a sign above a level's index.
FPX_INLINE constexpr int level_start(int group) { return 16 + 8 * group; }

// Its high bits are junk.
FPX_INLINE u32 level_index(u32 record, int group) { return record >> level_start(group); }

FPX_INLINE float nested_scale(u32 record, int group, float level, float mean) {
  const float span = as_float(as_bits(value_of(ScaleType::float16, record) - mean) & 0x7FFFFFFF);
  const u32 sign = record << (24 - level_start(group)) & 0x80000000;
  // Adding 0 rounds the product, which a compiler would otherwise fuse with the sum.
  return (as_float(as_bits(level) | sign) * span + 0.0F) + mean;
}

}  // namespace fpx
