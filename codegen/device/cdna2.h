// The matrix unit of CDNA2, which reads a subnormal operand as zero.
#pragma once

#include "mfma.h"

namespace fpx {

struct Matrix : Mfma {
  static constexpr bool kFlushesSubnormals = true;
};

}  // namespace fpx
