// Writes the packed layout, one chunk at a time. Shared by the host and the pack kernel.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/common/layout.h"

namespace fpx {

FPX_INLINE u32 gather_quad(Element element, const PackArguments& args, i64 row, i64 step_start,
                           int quarter) {
  u32 quad = 0;
  FPX_UNROLL
  for (int byte = 0; byte < 4; ++byte) {
    const i64 k = step_start + k_in_step(quarter, byte);
    const u32 code = row < args.size_n && k < args.size_k ? args.codes[row * args.size_k + k] : 0;
    quad |= (code_to_byte(element, code) & byte_mask(element)) << (8 * byte);
  }
  return quad;
}

// `bit_fields_of(Index<step>)` gives quad_fields: a constant on a GPU, a table entry on the host.
template <class BitFieldsOf>
FPX_INLINE void pack_chunk(Layout layout, BitFieldsOf bit_fields_of, const PackArguments& args,
                           i64 tile, int chunk) {
  const i64 k_tiles = ceil_div(args.size_k, kTileK);
  const i64 row = tile / k_tiles * kTileN + chunk % kTileN;
  const i64 tile_start = tile % k_tiles * kTileK;
  const int quarter = chunk / kTileN;
  u8* const out = args.tiles + tile * layout.tile_bytes();

  u32 words[kMaxBits] = {};
  static_for<kSteps>([&](auto step) {
    const i64 step_start = tile_start + i64{kStepK} * step.value;
    const u32 quad = gather_quad(layout.element, args, row, step_start, quarter);
    const auto& fields = bit_fields_of(step);
    FPX_UNROLL
    for (int i = 0; i < fields.count; ++i) {
      const BitField field = fields.field[i];
      words[field.word] |= moved(quad & field.mask, -field.shift, field.wraps);
    }
  });
  FPX_UNROLL
  for (int word = 0; word < layout.element.bits(); ++word) {
    *reinterpret_cast<u32*>(out + layout.word_offset(chunk, word)) = words[word];
  }

  if (quarter != 0) return;
  if (layout.has_records()) {
    const int head = layout.row_scale_bytes();
    const i64 record = (row * k_tiles + tile % k_tiles) * layout.record_bytes();
    const int bytes = chunk % layout.rows_a_zero() == 0 ? layout.record_bytes() : head;
    for (int i = 0; i < bytes; ++i) {
      out[i < head ? layout.scales_offset(chunk) + i : layout.zeros_offset(chunk) + i - head] =
          row < args.size_n ? args.block_scales[record + i] : 0;
    }
    return;
  }
  const i64 groups = ceil_div(args.size_k, layout.group_size);
  const i64 first_group = tile_start / layout.group_size;
  const auto copy_scales = [&](const u8* scales, ScaleType type, u8* to) {
    const int bytes = bytes_of(type);
    const auto byte = [&](int i) -> u32 {
      const bool inside = row < args.size_n && first_group * bytes + i < groups * bytes;
      return inside ? scales[(row * groups + first_group) * bytes + i] : 0;
    };
    for (int i = 0; i < layout.groups() * bits_in_tile(type) / 8; ++i) {
      to[i] = type == ScaleType::int4 ? (byte(2 * i) & 0xF) | byte(2 * i + 1) << 4 : byte(i);
    }
  };
  copy_scales(args.block_scales, layout.block_scale, out + layout.scales_offset(chunk));
  copy_scales(args.zeros, layout.zero_type(), out + layout.zeros_offset(chunk));
}

}  // namespace fpx
