// The GPU families, as data.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace fpx {

enum class Vendor : std::uint8_t { amd, nvidia };

struct Family {
  std::string_view name;
  Vendor vendor;
  std::string_view header;  // its primitives, in codegen/device
  bool has_matrix_unit;     // whether the header defines Matrix, which the fused kernel needs
  int lanes;
  int shared_bytes;  // the most that a block may use on any member
  // Of the largest member. A config must not depend on the card, or it could not be built without.
  int compute_units;
  bool overlaps_launches;  // whether a kernel can start before the previous one has ended
};

struct Target {
  std::string name;  // as its compiler spells it: gfx1100, gfx90a:sramecc+:xnack-, sm_90
  const Family* family;
};

// Checks only the spelling. Whether the installed compiler knows the target is for it to say.
Target parse_target(std::string_view name);
bool is_supported_target(std::string_view name);

}  // namespace fpx
