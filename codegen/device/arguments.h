// What each kernel takes. Host and device compile these same structs, because neither driver
// checks the types of a launch's arguments.
#pragma once

#include "prelude.h"

namespace fpx {

constexpr int kMaxSegments = 8;

// In our layout the tiles are 16-byte aligned and hold all but the float32 scale of each row.
// Otherwise a Storage says what these are.
struct WeightData {
  const u8* codes;
  const void* scales;
  const void* block_scales = nullptr;
  const void* shifts = nullptr;
};

struct TilePlace {
  const WeightData& weight;
  int row_tile;
  int depth_tile;
};

struct Segment {
  WeightData weight;
  const void* bias;  // [N] in the dtype of x, if the problem has one
  void* out;         // [M, N], dense and 16-byte aligned. A pair writes to its first one's
};

// A kernel with fewer segments takes the start of the largest of these.
template <int kSegments>
struct LinearArguments {
  const void* x;  // [M, K]. When 8 divides K, each row is 16-byte aligned
  i64 x_stride;   // elements from row to row
  i64 tokens;     // M
  Segment segment[kSegments];
};

struct DequantizeArguments {
  WeightData weight;
  void* out;  // [N, K], dense and 16-byte aligned
};

// Both are 16-byte aligned.
struct CastArguments {
  const void* in;
  void* out;
  i64 count;
};

struct PackArguments {
  const u8* codes;         // [N, K], one code a byte
  const u8* block_scales;  // [N, groups], if the format has them
  const u8* shifts;        // the same
  u8* tiles;
  i64 rows;   // N
  i64 depth;  // K
};

}  // namespace fpx
