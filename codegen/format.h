// The weight formats and activation dtypes, as data.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "codegen/device/layout.h"

namespace fpx {

struct Format {
  std::string_view name;
  Layout layout;
};

inline constexpr std::array kFormats{
    Format{"fp3_e1m1", {{1, 1}, BlockScale::none}},
    Format{"fp3_e2m0", {{2, 0}, BlockScale::none}},
    Format{"fp4_e1m2", {{1, 2}, BlockScale::none}},
    Format{"fp4_e2m1", {{2, 1}, BlockScale::none}},
    Format{"fp4_e3m0", {{3, 0}, BlockScale::none}},
    Format{"fp5_e1m3", {{1, 3}, BlockScale::none}},
    Format{"fp5_e2m2", {{2, 2}, BlockScale::none}},
    Format{"fp5_e3m1", {{3, 1}, BlockScale::none}},
    Format{"fp5_e4m0", {{4, 0}, BlockScale::none}},
    Format{"fp6_e1m4", {{1, 4}, BlockScale::none}},
    Format{"fp6_e2m3", {{2, 3}, BlockScale::none}},
    Format{"fp6_e3m2", {{3, 2}, BlockScale::none}},
    Format{"fp6_e4m1", {{4, 1}, BlockScale::none}},
    Format{"fp6_e5m0", {{5, 0}, BlockScale::none}},
    Format{"fp7_e1m5", {{1, 5}, BlockScale::none}},
    Format{"fp7_e2m4", {{2, 4}, BlockScale::none}},
    Format{"fp7_e3m3", {{3, 3}, BlockScale::none}},
    Format{"fp7_e4m2", {{4, 2}, BlockScale::none}},
    Format{"fp7_e5m1", {{5, 1}, BlockScale::none}},
    Format{"fp7_e6m0", {{6, 0}, BlockScale::none}},
    Format{"nvfp4", {{2, 1}, BlockScale::e4m3_per_16}},
};

// Takes any letter case and the short names. Allocates only to throw std::invalid_argument.
const Format& find_format(std::string_view name);

// Its place in kFormats. Another library has a copy of that array, at another address.
std::size_t index_of(const Format& format);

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
Dtype find_dtype(std::string_view name);

}  // namespace fpx
