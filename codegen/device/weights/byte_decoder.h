// Turns quads of codes into the four 8-bit numbers that multiply 8-bit activations. It is exact.
#pragma once

#include "codegen/device/common/layout.h"

namespace fpx {

template <class Spec>
struct ByteDecoder {
  using Input = typename Spec::Input;
  static constexpr int kMantissaBits = Spec::layout().element.mantissa_bits;
  static constexpr Encoding kEncoding = Spec::layout().element.encoding;
  static constexpr int kShift = magnitude_shift(Spec::layout().element);
  static constexpr u32 kMagnitudes = Spec::layout().element.magnitude_mask() * kEachByte;
  static constexpr u32 kSigns = 0x80 * kEachByte;
  static constexpr u32 kLowBits = 0x7F * kEachByte;

  // A decoded byte is its weight, short of its scales, times two to this power.
  static constexpr int kExponent =
      kSame<Input, Int8> ? 0 : Spec::layout().element.bias() - (kSame<Input, E4m3> ? 7 : 8);

  FPX_INLINE static u32 float_bytes(u32 quad) {
    if constexpr (kEncoding ==
                  (kSame<Input, E4m3> ? Encoding::top_is_nan : Encoding::unsigned_zero)) {
      return quad;
    }
    const u32 magnitudes = moved(quad & kMagnitudes << kShift, 3 - kMantissaBits - kShift, false);
    if constexpr (kSame<Input, E4m3>) return magnitudes | (quad & kSigns);
    // -0 would be NaN.
    const u32 bytes = magnitudes | (quad & kSigns & (magnitudes + kLowBits));
    if constexpr (kEncoding != Encoding::top_is_nan) return bytes;
    const u32 nans = (magnitudes + kEachByte) & kSigns;
    return (bytes | nans) ^ (nans - (nans >> 7));
  }

  FPX_INLINE static u32 decode(u32 quad) {
    if constexpr (kSame<Input, Int8>) {
      return quad ^ kSigns;  // the layout stores integers with a bias
    } else {
      return float_bytes(quad);
    }
  }
};

}  // namespace fpx
