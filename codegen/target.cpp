#include "codegen/target.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <stdexcept>

namespace fpx {
namespace {

constexpr int kKiB = 1024;

// Each is {block_m, n_tiles, waves, stage_steps, copy_stages, ping_pong}.
template <std::size_t kCount>
using Tiles = std::array<TiledConfig, kCount>;
constexpr Tiles<3> kPortable32Tiles{{{16, 2, 4, 4}, {16, 2, 2, 4}, {16, 1, 2, 4}}};
constexpr Tiles<3> kPortable64Tiles{{{16, 4, 2, 4}, {16, 2, 2, 4}, {16, 1, 2, 4}}};
constexpr Tiles<3> kRdna2Tiles{{{32, 2, 4, 4}, {16, 2, 4, 4}, {16, 2, 2, 4}}};
constexpr Tiles<3> kRdna3Tiles{{{128, 1, 8, 4}, {128, 1, 4, 4}, {64, 1, 4, 4}}};
constexpr Tiles<3> kRdna4Tiles{{{128, 2, 8, 4}, {128, 1, 8, 4}, {64, 1, 4, 4}}};
constexpr Tiles<5> kCdna2Tiles{
    {{128, 2, 4, 4}, {128, 1, 4, 4}, {64, 1, 4, 4}, {128, 2, 8, 4, 2, true}, {64, 1, 4, 4, 2}}};
constexpr Tiles<6> kCdna3Tiles{{{256, 2, 8, 4},
                                {128, 2, 4, 4},
                                {64, 1, 4, 4},
                                {256, 2, 8, 4, 2, true},
                                {128, 2, 4, 4, 2},
                                {64, 1, 4, 4, 2}}};
constexpr Tiles<6> kCdna4Tiles{{{256, 2, 8, 4},
                                {128, 2, 4, 4},
                                {64, 1, 4, 4},
                                {256, 2, 8, 4, 4, true},
                                {128, 2, 4, 4, 4},
                                {64, 1, 4, 4, 4}}};
constexpr Tiles<5> kMma16Tiles{
    {{128, 2, 8, 4, 4}, {160, 2, 4, 4, 4}, {128, 2, 4, 4, 4}, {80, 2, 4, 4, 4}, {64, 2, 4, 4, 4}}};

// Each is {name, header, cycles, lane_rows, lane_quarters, max_m, tiled, copies}.
constexpr MatrixUnit kPortable32{"portable", "arch/portable.h", 0, 1, 2, 8, kPortable32Tiles};
constexpr MatrixUnit kPortable64{"portable", "arch/portable.h", 0, 1, 1, 8, kPortable64Tiles};
constexpr MatrixUnit kMma16{"mma.sync",      "arch/nvidia/mma_sync_16.h", 8, 2, 1, 32, kMma16Tiles,
                            Copies::cp_async};
constexpr MatrixUnit kMma8{"mma.sync", "arch/nvidia/mma_sync_8.h", 8, 2, 1, 8, {}};

constexpr Hardware kRdna2{32, 40, 128 * kKiB, 128 * kKiB, 64 * kKiB};
constexpr Hardware kGcn{64, 60, 64 * kKiB, 64 * kKiB, 64 * kKiB};
constexpr Hardware kHopper{32, 132, 64 * kKiB, 227 * kKiB, 227 * kKiB};
constexpr Capacity kRdnaCapacity{16, 1024, 16, 0, 32, 1024};
constexpr Capacity kCdnaCapacity{8, 512, 8, 800, 16, 512};

// All that is known of each GPU family. The first match wins.
// clang-format off
constexpr auto kFamilies = std::to_array<Family>({
    {.name = "RDNA2", .processors = "gfx103?", .hardware = kRdna2, .capacity = kRdnaCapacity,
     .unit = {"dot2", "arch/amd/dot2.h", 0, 1, 2, 16, kRdna2Tiles},
     .has_int8 = true},
    {.name = "RDNA3", .processors = "gfx110? gfx115?",
     .hardware = {32, 48, 192 * kKiB, 128 * kKiB, 64 * kKiB}, .cache_mib = 96,
     .capacity = kRdnaCapacity, .large_processors = "gfx1100 gfx1101 gfx1151",
     .unit = {"WMMA", "arch/amd/rdna3.h", 32, 1, 4, 32, kRdna3Tiles},
     // WMMA takes 16 tokens' time for two, and both half-waves decode the same weights.
     .small_m_unit = {"dot2", "arch/amd/dot2.h", 0, 1, 2, 2, {}},
     .has_int8 = true},
    {.name = "RDNA4", .processors = "gfx120?",
     .hardware = {32, 32, 192 * kKiB, 128 * kKiB, 64 * kKiB}, .cache_mib = 64,
     .capacity = kRdnaCapacity, .large_processors = "gfx120?",
     .unit = {"WMMA", "arch/amd/rdna4.h", 16, 1, 2, 32, kRdna4Tiles},
     .fp8 = InputType::e4m3, .has_int8 = true},
    {.name = "CDNA2", .processors = "gfx90a",
     .hardware = {64, 110, 128 * kKiB, 64 * kKiB, 64 * kKiB}, .cache_mib = 8,
     .capacity = kCdnaCapacity,
     .unit = {"MFMA", "arch/amd/cdna2.h", 32, 1, 1, 32, kCdna2Tiles, Copies::direct_4},
     .has_int8 = true},
    {.name = "CDNA3", .processors = "gfx94#",
     .hardware = {64, 304, 128 * kKiB, 64 * kKiB, 64 * kKiB, 8}, .cache_mib = 256,
     .capacity = kCdnaCapacity,
     .unit = {"MFMA", "arch/amd/cdna3.h", 16, 1, 1, 32, kCdna3Tiles, Copies::direct_4},
     .fp8 = InputType::e4m3_fnuz, .has_int8 = true},
    {.name = "CDNA4", .processors = "gfx950",
     .hardware = {64, 256, 128 * kKiB, 160 * kKiB, 160 * kKiB, 8}, .cache_mib = 256,
     .capacity = {8, 512, 8, 800, 16, 1280},
     .unit = {"MFMA", "arch/amd/cdna4.h", 16, 1, 1, 32, kCdna4Tiles, Copies::direct_16},
     .fp8_unit = {"MFMA f8f6f4", "arch/amd/cdna4_fp8.h", 32, 1, 1, 0,
                  kCdna4Tiles, Copies::direct_16, 4},
     .fp8 = InputType::e4m3, .has_int8 = true, .needs = "ROCm 7.0"},
    {.name = "other wave32", .processors = "gfx101?", .hardware = kRdna2,
     .capacity = {20, 1024, 8, 0, 32, 512}, .unit = kPortable32},
    {.name = "other wave32", .processors = "gfx1##?", .hardware = kRdna2, .unit = kPortable32},
    {.name = "other wave64", .processors = "gfx90?", .hardware = kGcn,
     .capacity = {10, 256, 4, 800, 16, 512}, .unit = kPortable64},
    {.name = "other wave64", .processors = "gfx9#?", .hardware = kGcn, .unit = kPortable64},
    {.name = "Ampere and Ada", .processors = "sm_8#", .vendor = Vendor::nvidia,
     .hardware = {32, 108, 64 * kKiB, 100 * kKiB, 99 * kKiB},
     .unit = kMma16, .small_m_unit = kMma8},
    {.name = "Hopper", .processors = "sm_90", .vendor = Vendor::nvidia,
     .hardware = kHopper, .cache_mib = 60, .unit = kMma16, .small_m_unit = kMma8,
     .fp8 = InputType::e4m3, .has_int8 = true,
     .has_pdl = true, .was_timed = true, .has_warpgroups = true},
    // Only without_hopper() leads here. Like an AMD family, it has its paths timed at first use.
    {.name = "Hopper, shared kernels", .processors = "sm_90", .vendor = Vendor::nvidia,
     .hardware = kHopper, .cache_mib = 60, .unit = kMma16, .small_m_unit = kMma8,
     .fp8 = InputType::e4m3, .has_int8 = true},
    {.name = "Blackwell", .processors = "sm_1##", .vendor = Vendor::nvidia,
     .hardware = {32, 148, 64 * kKiB, 100 * kKiB, 99 * kKiB},
     .unit = kMma16, .small_m_unit = kMma8, .needs = "CUDA 12.8", .has_pdl = true},
    {.name = "other NVIDIA", .processors = "sm_7#", .vendor = Vendor::nvidia,
     .hardware = {32, 80, 64 * kKiB, 64 * kKiB, 48 * kKiB}, .unit = kPortable32},
});
// clang-format on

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

// A variant of the processor, as in gfx1250-strict, and then its features.
bool is_amd_suffix(std::string_view suffix) {
  if (suffix.starts_with('-')) {
    const std::size_t end = suffix.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789", 1);
    if (suffix.size() == 1 || end == 1) return false;
    suffix.remove_prefix(std::min(end, suffix.size()));
  }
  for (const std::string_view feature : {":sramecc", ":xnack"}) {
    if (!suffix.starts_with(feature)) continue;
    suffix.remove_prefix(feature.size());
    if (!suffix.starts_with('+') && !suffix.starts_with('-')) return false;
    suffix.remove_prefix(1);
  }
  return suffix.empty();
}

const Family* find_family(std::string_view name) {
  const std::string_view processor = name.substr(0, name.find_first_of("-:"));
  const std::string_view suffix = name.substr(processor.size());
  for (const Family& family : kFamilies) {
    const bool valid = family.vendor == Vendor::amd ? is_amd_suffix(suffix) : suffix.empty();
    if (valid && matches(family.processors, processor)) return &family;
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

Capacity capacity_of(const Target& target) {
  const Family& family = *parse_target(target.name).family;  // not its portable twin's
  Capacity capacity = family.capacity;
  if (matches(family.large_processors, target.name.substr(0, target.name.find_first_of("-:")))) {
    capacity.vector_registers += capacity.vector_registers / 2;
    capacity.vector_granule += capacity.vector_granule / 2;
  }
  return capacity;
}

const MatrixUnit& tiled_unit(const Target& target, InputType input) {
  const Family& family = *target.family;
  return input == family.fp8 && !family.fp8_unit.header.empty() ? family.fp8_unit : family.unit;
}

Target without_hopper(const Target& target) {
  if (!target.family->has_warpgroups) return target;
  return {target.name, std::ranges::find_if(kFamilies, [&](const Family& other) {
            return other.processors == target.family->processors && !other.has_warpgroups;
          })};
}

Target portable_twin(const Target& target) {
  const auto* const twin = std::ranges::find_if(kFamilies, [&](const Family& other) {
    return other.unit.header == kPortable32.header && other.vendor == target.family->vendor &&
           other.hardware.lanes == target.family->hardware.lanes;
  });
  return {target.name, twin};
}

}  // namespace fpx
