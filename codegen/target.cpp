#include "codegen/target.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <stdexcept>

namespace fpx {
namespace {

constexpr int kKiB = 1024;

struct Row {
  std::string_view patterns;  // separated by spaces; # is a decimal digit and ? a hexadecimal one
  Family family;
};

// The first match wins.
constexpr std::array kRows{
    Row{"gfx110? gfx115?", {"RDNA3", Vendor::amd, "wmma_gfx11.h", true, 32, 64 * kKiB, 96, false}},
    Row{"gfx1##?", {"other RDNA", Vendor::amd, "amd.h", false, 32, 64 * kKiB, 80, false}},
    Row{"gfx9#?", {"GCN and CDNA", Vendor::amd, "amd.h", false, 64, 64 * kKiB, 304, false}},
    Row{"sm_7#", {"Volta and Turing", Vendor::nvidia, "nvidia.h", false, 32, 48 * kKiB, 80, false}},
    Row{"sm_8#", {"Ampere and Ada", Vendor::nvidia, "mma_sm80.h", true, 32, 99 * kKiB, 108, false}},
    Row{"sm_90", {"Hopper", Vendor::nvidia, "mma_sm80.h", true, 32, 227 * kKiB, 132, true}},
    Row{"sm_1##", {"Blackwell", Vendor::nvidia, "mma_sm80.h", true, 32, 99 * kKiB, 148, true}},
};

bool matches_character(char pattern, char character) {
  const bool decimal = character >= '0' && character <= '9';
  if (pattern == '#') return decimal;
  if (pattern == '?') return decimal || (character >= 'a' && character <= 'f');
  return pattern == character;
}

bool matches(std::string_view patterns, std::string_view processor) {
  const std::size_t space = patterns.find(' ');
  return std::ranges::equal(patterns.substr(0, space), processor, matches_character) ||
         (space != std::string_view::npos && matches(patterns.substr(space + 1), processor));
}

bool are_amd_features(std::string_view features) {
  for (const std::string_view feature : {":sramecc", ":xnack"}) {
    if (!features.starts_with(feature)) continue;
    features.remove_prefix(feature.size());
    if (!features.starts_with('+') && !features.starts_with('-')) return false;
    features.remove_prefix(1);
  }
  return features.empty();
}

const Family* find_family(std::string_view name) {
  const std::string_view processor = name.substr(0, name.find(':'));
  const std::string_view features = name.substr(processor.size());
  for (const auto& [patterns, family] : kRows) {
    const bool valid = family.vendor == Vendor::amd ? are_amd_features(features) : features.empty();
    if (valid && matches(patterns, processor)) return &family;
  }
  return nullptr;
}

}  // namespace

bool is_supported_target(std::string_view name) { return find_family(name) != nullptr; }

Target parse_target(std::string_view name) {
  if (const Family* const family = find_family(name)) return {std::string(name), family};
  throw std::invalid_argument(fmt::format(
      "unknown target {:?}; a target looks like gfx1100, gfx90a:sramecc+:xnack- or sm_90", name));
}

}  // namespace fpx
