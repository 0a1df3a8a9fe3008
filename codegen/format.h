// The weight formats and activation dtypes, as data.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "codegen/device/common/layout.h"

namespace fpx {

struct NamedElement {
  std::string_view name;
  Element element;
};

inline constexpr std::array kElements{
    NamedElement{"fp3_e1m1", {1, 1}},
    NamedElement{"fp3_e2m0", {2, 0}},
    NamedElement{"fp4_e1m2", {1, 2}},
    NamedElement{"fp4_e2m1", {2, 1}},
    NamedElement{"fp4_e3m0", {3, 0}},
    NamedElement{"fp5_e1m3", {1, 3}},
    NamedElement{"fp5_e2m2", {2, 2}},
    NamedElement{"fp5_e3m1", {3, 1}},
    NamedElement{"fp5_e4m0", {4, 0}},
    NamedElement{"fp6_e1m4", {1, 4}},
    NamedElement{"fp6_e2m3", {2, 3}},
    NamedElement{"fp6_e3m2", {3, 2}},
    NamedElement{"fp6_e4m1", {4, 1}},
    NamedElement{"fp6_e5m0", {5, 0}},
    NamedElement{"fp7_e1m5", {1, 5}},
    NamedElement{"fp7_e2m4", {2, 4}},
    NamedElement{"fp7_e3m3", {3, 3}},
    NamedElement{"fp7_e4m2", {4, 2}},
    NamedElement{"fp7_e5m1", {5, 1}},
    NamedElement{"fp7_e6m0", {6, 0}},
    NamedElement{"fp8_e4m3", e4m3()},
    NamedElement{"fp8_e5m2", {5, 2, Encoding::ieee}},
    NamedElement{"fp8_e4m3fnuz", {4, 3, Encoding::unsigned_zero}},
    NamedElement{"fp8_e5m2fnuz", {5, 2, Encoding::unsigned_zero}},
    NamedElement{"int2", {0, 1, Encoding::integer}},
    NamedElement{"int3", {0, 2, Encoding::integer}},
    NamedElement{"int4", {0, 3, Encoding::integer}},
    NamedElement{"int5", {0, 4, Encoding::integer}},
    NamedElement{"int6", {0, 5, Encoding::integer}},
    NamedElement{"int7", {0, 6, Encoding::integer}},
    NamedElement{"int8", {0, 7, Encoding::integer}},
    NamedElement{"uint2", {0, 1, Encoding::natural}},
    NamedElement{"uint3", {0, 2, Encoding::natural}},
    NamedElement{"uint4", {0, 3, Encoding::natural}},
    NamedElement{"uint5", {0, 4, Encoding::natural}},
    NamedElement{"uint6", {0, 5, Encoding::natural}},
    NamedElement{"uint7", {0, 6, Encoding::natural}},
    NamedElement{"uint8", {0, 7, Encoding::natural}},
    NamedElement{"nf4", {0, 3, Encoding::table, Table::nf4}},
    NamedElement{"fp4_bnb", {0, 3, Encoding::table, Table::fp4_bnb}},
    NamedElement{"iq4", {0, 3, Encoding::table, Table::iq4}},
};

struct Format {
  std::string name;
  Layout layout;
  std::size_t element_index;  // in kElements
  std::size_t index;          // in all_formats, of the format without any permutation
  bool is_listed;             // whether lists of formats show it
  // Whether its name ends in _perm. Its columns are stored in another order, which one
  // more row of tiles holds, and the rows before that are a weight in the plain format.
  bool is_permuted = false;
};

// Every element with one scale a row, the standard block formats, and every element in groups.
// Those are named <element>_g<size>[_f32][_zp|_zp8|_zp4|_offset], where _f32 means float32 scales.
// The formats with a permutation are left out, as no kernel sees them.
const std::vector<Format>& all_formats();

// Takes any letter case and the short names. Allocates only to throw std::invalid_argument.
const Format& find_format(std::string_view name);

// The format that kernels see.
inline const Format& in_order(const Format& format) { return all_formats()[format.index]; }

// Throws std::invalid_argument for a format with a permutation, which `user` cannot apply.
void require_in_order(const Format& format, std::string_view user);

std::string_view name_of(ScaleType type);
std::string_view name_of(ZeroKind zero_kind);

// Which bit of its tile holds that bit of a code.
int bit_position(const Layout& layout, int row, int k, int bit);

enum class Dtype : std::uint8_t { float16, bfloat16, float32 };

struct DtypeInfo {
  Dtype dtype;
  std::string_view name;
  std::string_view device_type;
  int bytes;
};

const DtypeInfo& info(Dtype dtype);
ScaleType scale_type_of(Dtype dtype);
Dtype find_dtype(std::string_view name);

}  // namespace fpx
