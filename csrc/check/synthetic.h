// Seeded operands. They repeat after a few rows, so the CPU can afford every expected output.
#pragma once

#include <random>
#include <vector>

#include "codegen/format.h"

namespace fpx {

using Random = std::mt19937;

std::vector<u8> random_bytes(std::size_t count, Random& random);

// Between 0.25 and 1 in magnitude, and exact in every dtype.
std::vector<float> random_values(std::size_t count, Random& random);

// Every code occurs, so many are subnormal. Some rows have only the smallest block scales.
struct SyntheticWeight {
  SyntheticWeight(const Format& format, i64 rows, i64 depth, Random& random);

  i64 period;                 // rows, after which the codes and `values` repeat
  std::vector<u8> codes;      // of one period
  std::vector<float> values;  // [period, K], short of the scales
  std::vector<float> scales;  // [N], which bring each row's norm near 1
};

// Exact values only.
u16 to_bits(Dtype dtype, float value);
double value_at(Dtype dtype, const u8* items, std::size_t index);

// The most that rounding a value to the dtype can change it.
double rounding_error(Dtype dtype, double value);

}  // namespace fpx
