// Rounds one step of a token or of a weight's row to 8 bits.
#pragma once

#include "codegen/device/common/layout.h"

namespace fpx {

// Its four quads, of the values times `inverse`.
FPX_INLINE Words<4> encode_step(Element element, const float (&values)[kStepK], float inverse) {
  Words<4> codes;
  FPX_UNROLL
  for (int quarter = 0; quarter < kQuarters; ++quarter) {
    float quad[4];
    FPX_UNROLL
    for (int byte = 0; byte < 4; ++byte) quad[byte] = values[k_in_step(quarter, byte)] * inverse;
    codes.word[quarter] = encode_quad(element, quad);
  }
  return codes;
}

}  // namespace fpx
