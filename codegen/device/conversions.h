// The kernels that quantizing uses: encode, decode and pack. Their sizes are run-time arguments.
#pragma once

#include "pack.h"

namespace fpx {

template <class Spec, class Body>
FPX_INLINE void for_each_item(i64 count, Body body) {
  const i64 stride = i64{Spec::kThreads} * block_count();
  for (i64 i = i64{Spec::kThreads} * block_x() + thread_index(); i < count; i += stride) body(i);
}

template <class Spec>
FPX_INLINE void encode(const CastArguments& args) {
  for_each_item<Spec>(args.count, [&](i64 i) {
    const float value = static_cast<const float*>(args.in)[i];
    static_cast<u8*>(args.out)[i] = encode_value(Spec::layout().element, value);
  });
}

template <class Spec>
FPX_INLINE void decode(const CastArguments& args) {
  for_each_item<Spec>(args.count, [&](i64 i) {
    const u8 code = static_cast<const u8*>(args.in)[i];
    static_cast<float*>(args.out)[i] = decode_code(Spec::layout().element, code);
  });
}

template <class Spec>
FPX_INLINE void pack(const PackArguments& args) {
  const auto pieces_of = [](auto step) {
    constexpr QuadPieces kPieces = quad_pieces(Spec::layout().element, decltype(step)::value);
    return kPieces;
  };
  for_each_item<Spec>(tile_count(args.rows, args.depth) * kChunks, [&](i64 i) {
    pack_chunk(Spec::layout(), pieces_of, args, i / kChunks, i % kChunks);
  });
}

}  // namespace fpx
