#include "csrc/cpu/conversions.h"

#include <algorithm>
#include <array>

#include "codegen/device/common/pack.h"

namespace fpx::cpu {

namespace {

template <class Value>
void encode_values(Element element, const CastArguments& arguments, i64 first, i64 end) {
  const auto* const values = static_cast<const Value*>(arguments.in);
  std::transform(
      values + first, values + end, static_cast<u8*>(arguments.out) + first,
      [=](Value value) { return static_cast<u8>(encode_value(element, to_float(value))); });
}

template <class Bits>
void permute_rows(const PermuteArguments& arguments, i64 first_row, i64 end_row) {
  for (i64 row = first_row; row < end_row; ++row) {
    const Bits* const in = static_cast<const Bits*>(arguments.in) + row * arguments.in_stride;
    Bits* const out = static_cast<Bits*>(arguments.out) + row * arguments.size_k;
    for (i64 k = 0; k < arguments.size_k; ++k) {
      const auto [from, to] = arguments.columns(static_cast<u32>(k));
      out[to] = in[from];
    }
  }
}

}  // namespace

void encode(const Format& format, Dtype dtype, const CastArguments& arguments, i64 first, i64 end) {
  constexpr std::array kByDtype{encode_values<Float16>, encode_values<BFloat16>,
                                encode_values<float>};
  kByDtype.at(static_cast<std::size_t>(dtype))(format.layout.element, arguments, first, end);
}

void decode(const Format& format, const CastArguments& arguments, i64 first, i64 end) {
  const auto* const codes = static_cast<const u8*>(arguments.in);
  std::transform(codes + first, codes + end, static_cast<float*>(arguments.out) + first,
                 [element = format.layout.element](u8 code) { return decode_code(element, code); });
}

void pack(const Format& format, const PackArguments& arguments, i64 first_tile, i64 end_tile) {
  std::array<QuadFields, kSteps> fields{};
  for (int step = 0; step < kSteps; ++step) fields[step] = quad_fields(format.layout.element, step);
  const auto bit_fields_of = [&](auto step) -> const QuadFields& { return fields[step.value]; };
  for (i64 tile = first_tile; tile < end_tile; ++tile) {
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      pack_chunk(format.layout, bit_fields_of, arguments, tile, chunk);
    }
  }
}

void permute(Dtype dtype, const PermuteArguments& arguments, i64 first_row, i64 end_row) {
  (dtype == Dtype::float32 ? permute_rows<u32> : permute_rows<u16>)(arguments, first_row, end_row);
}

}  // namespace fpx::cpu
