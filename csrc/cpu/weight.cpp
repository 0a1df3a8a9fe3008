#include "csrc/cpu/weight.h"

#include <algorithm>
#include <array>

#include "codegen/device/common/foreign_weight.h"
#include "codegen/device/common/nested_scales.h"
#include "csrc/base/environment.h"

namespace fpx::cpu {
namespace {

constexpr int kCacheLine = 64;
constexpr int kMaxRecordBytes = 24;  // two float16, and two bytes for each step

const BlockKernels& choose_kernels() {
#ifdef __x86_64__
  const std::string limit = environment("ATEN_CPU_CAPABILITY");
  if (limit == "default") return kPortableKernels;
  if (limit != "avx2" && __builtin_cpu_supports("avx512bw")) return kAvx512Kernels;
  // Every processor with these two has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

using ByteTable = std::array<float, 256>;

template <class Value>
ByteTable tabulate(Value value) {
  ByteTable table{};
  for (u32 byte = 0; byte < table.size(); ++byte) table[byte] = value(byte);
  return table;
}

const ByteTable& code_values(const Format& format) {
  static const auto tables = [] {
    std::array<ByteTable, kElements.size()> all{};
    std::ranges::transform(kElements, all.begin(), [](const NamedElement& row) {
      return tabulate([&](u32 code) { return decode_code(row.element, code); });
    });
    return all;
  }();
  return tables[format.element_index];
}

// From a tile's [row][group] to [group][row].
template <ScaleType kType>
void read_scales(const u8* from, int groups, float (&to)[kSteps][kTileN]) {
  static const ByteTable bytes = tabulate([](u32 byte) { return value_of(kType, byte); });
  for (int group = 0; group < groups; ++group) {
    for (int row = 0; row < kTileN; ++row) {
      const i64 index = i64{row} * groups + group;
      const u32 bits = kType == ScaleType::int4 ? from[index / 2] >> index % 2 * 4
                                                : load_scale(kType, from, index);
      to[group][row] = bytes_of(kType) == 1 ? bytes[bits] : value_of(kType, bits);
    }
  }
}

void read_scales(ScaleType type, const u8* from, int groups, float (&to)[kSteps][kTileN]) {
  if (type == ScaleType::e4m3) read_scales<ScaleType::e4m3>(from, groups, to);
  if (type == ScaleType::e8m0) read_scales<ScaleType::e8m0>(from, groups, to);
  if (type == ScaleType::int4) read_scales<ScaleType::int4>(from, groups, to);
  if (type == ScaleType::int8) read_scales<ScaleType::int8>(from, groups, to);
  if (type == ScaleType::float16) read_scales<ScaleType::float16>(from, groups, to);
  if (type == ScaleType::float32) read_scales<ScaleType::float32>(from, groups, to);
}

void read_records(const Layout& layout, const u8* tile, TileScaling& scaling) {
  // [16 bits of a record][row], so that the loops over rows become vector code.
  u32 halves[kMaxRecordBytes / 2 + 1][kTileN] = {};
  const int head = layout.row_scale_bytes() / 2;
  for (int i = 0; i < layout.record_bytes() / 2; ++i) {
    const u8* const first = i < head ? tile + layout.scales_offset(0) + i64{2} * i
                                     : tile + layout.zeros_offset(0) + i64{2} * (i - head);
    const i64 stride = i < head ? head : layout.row_zero_bytes() / 2;
    for (int row = 0; row < kTileN; ++row) {
      halves[i][row] = load_scale(ScaleType::float16, first, row * stride);
    }
  }
  const u32 mask = (1U << layout.field_bits) - 1;
  const int bias = layout.field_bias();
  for (int term = 0; term < layout.record_terms(); ++term) {
    float factors[kTileN];
    for (int row = 0; row < kTileN; ++row) {
      factors[row] = (term == 0 ? 1.0F : -1.0F) * value_of(ScaleType::float16, halves[term][row]);
    }
    for (int group = 0; group < scaling.groups; ++group) {
      const int start = layout.field_start(term, group);
      float* const to = (term == 0 ? scaling.block_scales : scaling.offsets)[group];
      for (int row = 0; row < kTileN; ++row) {
        const u32 window = halves[start / 16][row] | halves[start / 16 + 1][row] << 16;
        const int field = static_cast<int>(window >> start % 16 & mask) - bias;
        to[row] = factors[row] * static_cast<float>(field);
      }
    }
  }
}

void read_nested(const Layout& layout, const u8* tile, TileScaling& scaling) {
  const u8* const records = tile + layout.scales_offset(0);
  const u8* const means = tile + layout.zeros_offset(0);
  for (int row = 0; row < kTileN; ++row) {
    const u32 record = load_scale(ScaleType::float32, records, row);
    const float mean = as_float(load_scale(ScaleType::float32, means, row / kMeanRows));
    for (int group = 0; group < scaling.groups; ++group) {
      scaling.block_scales[group][row] =
          nested_scale(record, group, load_level(level_index(record, group)), mean);
    }
  }
}

// Calls visit(tile, scaling, first row in the block) on each tile of a block.
template <class Visit>
void for_each_tile(const Weight& weight, i64 first_row, i64 k, Visit visit) {
  const Layout& layout = weight.format->layout;
  const int tile_bytes = layout.tile_bytes();
  const i64 k_tiles = ceil_div(weight.size_k, kTileK);
  TileScaling scaling;
  scaling.groups = layout.groups();
  scaling.zero_kind = layout.zero_kind;
  std::ranges::fill(scaling.block_scales[0], 1.0F);
  const Element element = layout.element;
  if (element.is_table()) scaling.table = values_of(element.table);
  // The kernels take every integer for signed.
  const float zero_point =
      static_cast<float>(element.integer_bias()) - static_cast<float>(element.sign_bit());
  for (int group = 0; element.is_integer() && group < scaling.groups; ++group) {
    std::ranges::fill(scaling.zero_points[group], zero_point);
    std::ranges::fill(scaling.offsets[group], 0.0F);
  }
  for (i64 row = first_row; row < std::min(first_row + kBlockN, weight.size_n); row += kTileN) {
    const u8* const tile = weight.data.codes + (row / kTileN * k_tiles + k / kTileK) * tile_bytes;
    if (k + kTileK < weight.size_k) {
      for (int i = 0; i < tile_bytes; i += kCacheLine) __builtin_prefetch(tile + tile_bytes + i);
    }
    const float* const scales = static_cast<const float*>(weight.data.scales) + row;
    if (row + kTileN <= weight.size_n) {
      std::copy_n(scales, kTileN, scaling.row_scales);
    } else {
      std::ranges::fill(scaling.row_scales, 0.0F);
      std::copy_n(scales, weight.size_n - row, scaling.row_scales);
    }
    if (layout.has_two_levels()) {
      read_records(layout, tile, scaling);
    } else if (layout.is_nested()) {
      read_nested(layout, tile, scaling);
    } else if (layout.has_groups()) {
      read_scales(layout.block_scale, tile + layout.scales_offset(0), scaling.groups,
                  scaling.block_scales);
      read_scales(layout.zero_type(), tile + layout.zeros_offset(0), scaling.groups,
                  layout.zero_kind == ZeroKind::offset ? scaling.offsets : scaling.zero_points);
    }
    visit(tile, scaling, row - first_row);
  }
}

void decode_foreign_block(const Weight& weight, int first_row, int first_k, float* block) {
  const ForeignWeight source{weight.format->layout.element, weight.storage,
                             static_cast<int>(weight.size_n), static_cast<int>(weight.size_k),
                             weight.data};
  const ByteTable& values = code_values(*weight.format);
  const int size_k = std::min(kTileK, source.size_k - first_k);
  for (int row = 0; row < std::min(kBlockN, source.size_n - first_row); ++row) {
    for (int k = 0; k < size_k; k += kVectorK) {
      float vector[kVectorK];
      source.read(first_row + row, first_k + k, [&](u32 code) { return values[code]; }, vector);
      for (int i = 0; i < kVectorK; ++i) block[(k + i) * kBlockN + row] = vector[i];
    }
  }
  std::fill(block + i64{size_k} * kBlockN, block + i64{kTileK} * kBlockN, 0.0F);
}

}  // namespace

const BlockKernels& kernels() {
  static const BlockKernels& chosen = choose_kernels();
  return chosen;
}

void decode_block(const Weight& weight, i64 first_row, i64 k, float* block) {
  if (weight.storage.is_foreign()) {
    decode_foreign_block(weight, static_cast<int>(first_row), static_cast<int>(k), block);
    return;
  }
  const auto decode = kernels().elements[weight.format->element_index].decode;
  for_each_tile(weight, first_row, k, [&](const u8* tile, const TileScaling& scaling, i64 row) {
    decode(tile, scaling, block + row);
  });
}

bool add_dots(const Weight& weight, i64 first_row, i64 k, const float* x, i64 tokens, float* sums) {
  const ElementKernels& own = kernels().elements[weight.format->element_index];
  const auto dot = weight.format->layout.groups() == 1 ? own.one_group_dot : own.grouped_dot;
  if (dot == nullptr || weight.storage.is_foreign()) return false;
  for_each_tile(weight, first_row, k, [&](const u8* tile, const TileScaling& scaling, i64 row) {
    for (i64 token = 0; token < tokens; ++token) {
      dot(tile, scaling, x + token * kTileK, sums + token * kBlockN + row);
    }
  });
  return true;
}

}  // namespace fpx::cpu
