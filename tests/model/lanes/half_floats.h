// The 16-bit inputs of the matrix and dot instructions.
#pragma once

#include <bit>
#include <cstdint>

#include "machine.h"

namespace lanes {

enum class Half { float16, bfloat16 };

inline float input_value(Half type, std::uint16_t bits) {
  const unsigned exponent_mask = type == Half::float16 ? 0x7C00 : 0x7F80;
  if ((machine->processor.features & kFlushesSubnormals) != 0 && (bits & exponent_mask) == 0) {
    bits &= 0x8000;
  }
  return type == Half::float16 ? static_cast<float>(std::bit_cast<_Float16>(bits))
                               : std::bit_cast<float>(std::uint32_t{bits} << 16);
}

}  // namespace lanes
