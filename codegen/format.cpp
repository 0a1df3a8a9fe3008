#include "codegen/format.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <stdexcept>
#include <utility>
#include <vector>

namespace fpx {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kShortNames{
    {{"fp6", "fp6_e3m2"}, {"fp5", "fp5_e2m2"}, {"fp4", "fp4_e2m1"}}};

constexpr std::array kDtypes{
    DtypeInfo{Dtype::float16, "float16", "Float16", 2},
    DtypeInfo{Dtype::bfloat16, "bfloat16", "BFloat16", 2},
    DtypeInfo{Dtype::float32, "float32", "float", 4},
};

bool spells(std::string_view text, std::string_view lower_case) {
  return std::ranges::equal(text, lower_case, [](unsigned char a, unsigned char b) {
    return a == b || std::tolower(a) == b;
  });
}

}  // namespace

const Format& find_format(std::string_view name) {
  for (const auto& [short_name, full_name] : kShortNames) {
    if (spells(name, short_name)) name = full_name;
  }
  for (const Format& format : kFormats) {
    if (spells(name, format.name)) return format;
  }
  std::vector<std::string_view> names(kFormats.size());
  std::ranges::transform(kFormats, names.begin(), &Format::name);
  throw std::invalid_argument(
      fmt::format("unknown format {:?}; the formats are {}", name, fmt::join(names, ", ")));
}

std::size_t index_of(const Format& format) { return &format - kFormats.data(); }

int bit_position(const Layout& layout, int row, int k, int bit) {
  const int byte = k % 2 * 2 + k % kStepDepth / 8;
  const int in_quad = 8 * byte + nth_set_bit(code_to_byte(layout.element, 1U << bit), 0);
  const QuadPieces pieces = quad_pieces(layout.element, k / kStepDepth);
  const Piece& piece = *std::find_if(pieces.piece, pieces.piece + pieces.count,
                                     [&](Piece each) { return (each.mask >> in_quad & 1) != 0; });
  return 8 * layout.word_offset(chunk_index(k % 8 / 2, row), piece.word) +
         ((in_quad - piece.shift) & 31);
}

const DtypeInfo& info(Dtype dtype) { return kDtypes.at(static_cast<std::size_t>(dtype)); }

Dtype find_dtype(std::string_view name) {
  for (const DtypeInfo& row : kDtypes) {
    if (row.name == name) return row.dtype;
  }
  throw std::invalid_argument(
      fmt::format("unsupported dtype {:?}; use float16, bfloat16 or float32", name));
}

}  // namespace fpx
