#include "csrc/cpu/conversions.h"

#include <algorithm>
#include <array>

#include "codegen/device/pack.h"

namespace fpx::cpu {

void encode(const Format& format, const CastArguments& arguments, i64 first, i64 end) {
  const auto* const values = static_cast<const float*>(arguments.in);
  std::transform(values + first, values + end, static_cast<u8*>(arguments.out) + first,
                 [element = format.layout.element](float value) {
                   return static_cast<u8>(encode_value(element, value));
                 });
}

void decode(const Format& format, const CastArguments& arguments, i64 first, i64 end) {
  const auto* const codes = static_cast<const u8*>(arguments.in);
  std::transform(codes + first, codes + end, static_cast<float*>(arguments.out) + first,
                 [element = format.layout.element](u8 code) { return decode_code(element, code); });
}

void pack(const Format& format, const PackArguments& arguments, i64 first_tile, i64 end_tile) {
  std::array<QuadPieces, kSteps> pieces{};
  for (int step = 0; step < kSteps; ++step) pieces[step] = quad_pieces(format.layout.element, step);
  const auto pieces_of = [&](auto step) -> const QuadPieces& { return pieces[step.value]; };
  for (i64 tile = first_tile; tile < end_tile; ++tile) {
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      pack_chunk(format.layout, pieces_of, arguments, tile, chunk);
    }
  }
}

}  // namespace fpx::cpu
