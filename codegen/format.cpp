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

const DtypeInfo& info(Dtype dtype) { return kDtypes.at(static_cast<std::size_t>(dtype)); }

Dtype find_dtype(std::string_view name) {
  for (const DtypeInfo& row : kDtypes) {
    if (row.name == name) return row.dtype;
  }
  throw std::invalid_argument(
      fmt::format("unsupported dtype {:?}; use float16, bfloat16 or float32", name));
}

}  // namespace fpx
