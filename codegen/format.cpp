#include "codegen/format.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <unordered_map>
#include <utility>
#include <vector>

namespace fpx {
namespace {

struct BlockFormat {
  std::string_view name;
  std::string_view element;
  ScaleType scale;
  int group_size;
  int field_bits = 0;
  ZeroKind zero_kind = ZeroKind::none;
};

constexpr std::array kBlockFormats{
    BlockFormat{"nvfp4", "fp4_e2m1", ScaleType::e4m3, 16},
    BlockFormat{"mxfp4", "fp4_e2m1", ScaleType::e8m0, 32},
    BlockFormat{"mxfp6_e2m3", "fp6_e2m3", ScaleType::e8m0, 32},
    BlockFormat{"mxfp6_e3m2", "fp6_e3m2", ScaleType::e8m0, 32},
    BlockFormat{"mxfp8_e4m3", "fp8_e4m3", ScaleType::e8m0, 32},
    BlockFormat{"mxfp8_e5m2", "fp8_e5m2", ScaleType::e8m0, 32},
    BlockFormat{"q2_k", "uint2", ScaleType::two_level, 16, 4, ZeroKind::offset},
    BlockFormat{"q3_k", "int3", ScaleType::two_level, 16, 6},
    BlockFormat{"q4_k", "uint4", ScaleType::two_level, 32, 6, ZeroKind::offset},
    BlockFormat{"q5_k", "uint5", ScaleType::two_level, 32, 6, ZeroKind::offset},
    BlockFormat{"q6_k", "int6", ScaleType::two_level, 16, 8},
    BlockFormat{"iq4_xs", "iq4", ScaleType::two_level, 32, 6},
    BlockFormat{"nf4_dq", "nf4", ScaleType::nested, 64, 8},
    BlockFormat{"fp4_bnb_dq", "fp4_bnb", ScaleType::nested, 64, 8},
};

struct ShortName {
  std::string_view name;
  std::string_view format;
  bool is_listed = false;  // the format
};

// An element that has a short name has no format without groups.
constexpr std::array kShortNames{
    ShortName{"fp6", "fp6_e3m2"},
    ShortName{"fp5", "fp5_e2m2"},
    ShortName{"fp4", "fp4_e2m1"},
    ShortName{"int2", "int2_g128"},
    ShortName{"int3", "int3_g128"},
    ShortName{"int4", "int4_g128", true},
    ShortName{"int5", "int5_g128"},
    ShortName{"int6", "int6_g128"},
    ShortName{"int7", "int7_g128"},
    ShortName{"int4_zp", "int4_g128_zp", true},
    ShortName{"uint2", "uint2_g128_offset"},
    ShortName{"uint3", "uint3_g128_offset"},
    ShortName{"uint4", "uint4_g128_offset"},
    ShortName{"uint5", "uint5_g128_offset"},
    ShortName{"uint6", "uint6_g128_offset"},
    ShortName{"uint7", "uint7_g128_offset"},
    ShortName{"uint8", "uint8_g128_offset"},
    ShortName{"nf4", "nf4_g64", true},
    ShortName{"fp4_bnb", "fp4_bnb_g64"},
    ShortName{"iq4", "iq4_g32"},
    ShortName{"iq4_nl", "iq4_g32"},
    ShortName{"q4_0", "int4_g32"},
    ShortName{"q4_1", "uint4_g32_offset"},
    ShortName{"q5_0", "int5_g32"},
    ShortName{"q5_1", "uint5_g32_offset"},
    ShortName{"q8_0", "int8_g32"},
};

constexpr std::array kDtypes{
    DtypeInfo{Dtype::float16, "float16", "Float16", 2},
    DtypeInfo{Dtype::bfloat16, "bfloat16", "BFloat16", 2},
    DtypeInfo{Dtype::float32, "float32", "float", 4},
};

void add_format(std::vector<Format>& formats, std::string name, std::string_view element,
                Layout layout, bool is_listed) {
  const auto* const row = std::ranges::find(kElements, element, &NamedElement::name);
  layout.element = row->element;
  const auto lists_it = [&](ShortName each) { return each.is_listed && each.format == name; };
  is_listed = is_listed || std::ranges::any_of(kShortNames, lists_it);
  formats.push_back({std::move(name), layout, static_cast<std::size_t>(row - kElements.begin()),
                     formats.size(), is_listed});
}

struct ZeroVariant {
  std::string_view suffix;
  ZeroKind kind;
  ScaleType zero_point_type = ScaleType::float16;
};

constexpr std::array kZeroVariants{
    ZeroVariant{"", ZeroKind::none},
    ZeroVariant{"_zp", ZeroKind::zero_point},
    ZeroVariant{"_zp8", ZeroKind::zero_point, ScaleType::int8},
    ZeroVariant{"_zp4", ZeroKind::zero_point, ScaleType::int4},
    ZeroVariant{"_offset", ZeroKind::offset},
};

bool takes(Element element, int group_size, const ZeroVariant& zero) {
  if (element.encoding == Encoding::natural) return zero.kind == ZeroKind::offset;
  // Only beside so few bits of codes is half a byte worth saving.
  if (zero.zero_point_type == ScaleType::int4 && (element.bits() > 3 || group_size > 32))
    return false;
  return element.is_integer() || zero.kind == ZeroKind::none;
}

void add_group_variants(std::vector<Format>& formats, const NamedElement& row) {
  for (int group_size = kStepK; group_size <= kTileK; group_size *= 2) {
    for (const ScaleType scale : {ScaleType::float16, ScaleType::float32}) {
      for (const ZeroVariant& zero : kZeroVariants) {
        if (!takes(row.element, group_size, zero)) continue;
        add_format(formats,
                   fmt::format("{}_g{}{}{}", row.name, group_size,
                               scale == ScaleType::float32 ? "_f32" : "", zero.suffix),
                   row.name, {{}, scale, group_size, zero.kind, zero.zero_point_type}, false);
      }
    }
  }
}

std::vector<Format> make_formats() {
  std::vector<Format> formats;
  for (const NamedElement& row : kElements) {
    if (std::ranges::count(kShortNames, row.name, &ShortName::name) > 0) continue;
    add_format(formats, std::string(row.name), row.name, {}, true);
  }
  for (const BlockFormat& row : kBlockFormats) {
    add_format(formats, std::string(row.name), row.element,
               {{}, row.scale, row.group_size, row.zero_kind, ScaleType::float16, row.field_bits},
               true);
  }
  for (const NamedElement& row : kElements) add_group_variants(formats, row);
  return formats;
}

// Only with groups does the order of the columns matter.
std::vector<Format> make_permuted_formats() {
  std::vector<Format> formats;
  for (const Format& format : all_formats()) {
    const Layout& layout = format.layout;
    if (!layout.element.is_integer() || bytes_of(layout.block_scale) < 2) continue;
    formats.push_back(
        {format.name + "_perm", layout, format.element_index, format.index, false, true});
  }
  return formats;
}

std::unordered_map<std::string_view, const Format*> index_formats() {
  static const auto& permuted = *new std::vector(make_permuted_formats());
  std::unordered_map<std::string_view, const Format*> by_name;
  for (const Format& format : all_formats()) by_name[format.name] = &format;
  for (const Format& format : permuted) by_name[format.name] = &format;
  for (const ShortName& row : kShortNames) by_name[row.name] = by_name.at(row.format);
  return by_name;
}

}  // namespace

// Never destroyed: another thread may still call an op while the process exits.
const std::vector<Format>& all_formats() {
  static const auto& formats = *new std::vector(make_formats());
  return formats;
}

const Format& find_format(std::string_view name) {
  static const auto& by_name = *new auto(index_formats());
  std::array<char, 32> lower_case{};  // longer than any name
  const std::string_view start = name.substr(0, lower_case.size());
  std::ranges::transform(start, lower_case.begin(), [](unsigned char letter) {
    return static_cast<char>(letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter);
  });
  const auto found = by_name.find({lower_case.data(), start.size()});
  if (found != by_name.end()) return *found->second;

  std::vector<std::string_view> names;
  for (const Format& format : all_formats()) {
    if (format.is_listed) names.push_back(format.name);
  }
  throw std::invalid_argument(
      fmt::format("unknown format {:?}; the formats are {}", name, fmt::join(names, ", ")));
}

void require_in_order(const Format& format, std::string_view user) {
  if (!format.is_permuted) return;
  throw std::invalid_argument(
      fmt::format("{} cannot take {}, whose columns are permuted", user, format.name));
}

std::string_view name_of(ScaleType type) {
  constexpr std::array<std::string_view, 10> kNames{"none",      "e4m3",    "e8m0",     "int4",
                                                    "int8",      "float16", "bfloat16", "float32",
                                                    "two_level", "nested"};
  return kNames.at(static_cast<std::size_t>(type));
}

std::string_view name_of(ZeroKind zero_kind) {
  constexpr std::array<std::string_view, 3> kNames{"none", "zero_point", "offset"};
  return kNames.at(static_cast<std::size_t>(zero_kind));
}

int bit_position(const Layout& layout, int row, int k, int bit) {
  const int byte = k % 2 * 2 + k % kStepK / 8;
  const int in_quad = 8 * byte + nth_set_bit(byte_mask(layout.element), bit);
  const QuadFields fields = quad_fields(layout.element, k / kStepK);
  const BitField& field =
      *std::find_if(fields.field, fields.field + fields.count,
                    [&](BitField each) { return (each.mask >> in_quad & 1) != 0; });
  return 8 * layout.word_offset(chunk_index(k % 8 / 2, row), field.word) +
         ((in_quad - field.shift) & 31);
}

const DtypeInfo& info(Dtype dtype) { return kDtypes.at(static_cast<std::size_t>(dtype)); }

ScaleType scale_type_of(Dtype dtype) {
  return std::array{ScaleType::float16, ScaleType::bfloat16, ScaleType::float32}.at(
      static_cast<std::size_t>(dtype));
}

Dtype find_dtype(std::string_view name) {
  for (const DtypeInfo& row : kDtypes) {
    if (row.name == name) return row.dtype;
  }
  throw std::invalid_argument(
      fmt::format("unsupported dtype {:?}; use float16, bfloat16 or float32", name));
}

}  // namespace fpx
