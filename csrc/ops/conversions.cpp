#include "csrc/ops/conversions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <stdexcept>

#include "csrc/cpu/conversions.h"
#include "csrc/ops/execution.h"
#include "csrc/ops/packed_weight.h"

namespace fpx::ops {
namespace {

constexpr i64 kElementsPerThread = i64{1} << 15;

Device cpu_device() { return {aoti_torch_device_type_cpu(), -1}; }

// False if the kernel failed its check, of which the user has been warned. The CPU then serves.
bool convert_on_gpu(Conversion conversion, const Format& format, Device device, i64 items,
                    const void* arguments) {
  const TorchCaller caller(device);
  const LoadedKernel* const kernel = caller.gpu().converter(conversion, format, caller);
  if (kernel != nullptr) caller.launch(*kernel, items, arguments);
  return kernel != nullptr;
}

Tensor cast(Conversion conversion, Tensor& in, std::int32_t out_dtype, const Format& format) {
  in.make_dense();
  Tensor out = Tensor::empty(in.sizes(), out_dtype, in.device());
  const CastArguments arguments{in.data(), out.data(), in.count()};
  if (in.device().is_cpu()) {
    const auto convert = conversion == Conversion::encode ? cpu::encode : cpu::decode;
    parallel_for(arguments.count, kElementsPerThread,
                 [&](i64 first, i64 end) { convert(format, arguments, first, end); });
  } else if (arguments.count > 0 &&
             !convert_on_gpu(conversion, format, in.device(), arguments.count, &arguments)) {
    Tensor on_cpu = in.copied_to(cpu_device());
    out.copy_from(cast(conversion, on_cpu, out_dtype, format));
  }
  return out;
}

void validate_block_scales(const std::optional<Tensor>& block_scales, const Tensor& codes,
                           const Format& format) {
  if (block_scales.has_value() != format.layout.has_block_scales()) {
    throw std::invalid_argument(
        fmt::format("{} {} block scales", format.name, block_scales ? "has no" : "needs"));
  }
  if (!block_scales) return;
  const auto expected = dims(codes.sizes()[0], ceil_div(codes.sizes()[1], kStepDepth));
  if (block_scales->dtype() != aoti_torch_dtype_uint8() ||
      !std::ranges::equal(block_scales->sizes(), expected)) {
    throw std::invalid_argument(fmt::format("block scales must be uint8 of shape {}", expected));
  }
  require_device(*block_scales, "its block scale", codes.device());
}

}  // namespace

Tensor encode(Tensor values, const Format& format) {
  if (values.dtype() != aoti_torch_dtype_float32()) {
    throw std::invalid_argument("the values to encode must be float32");
  }
  return cast(Conversion::encode, values, aoti_torch_dtype_uint8(), format);
}

Tensor decode(Tensor codes, const Format& format) {
  if (codes.dtype() != aoti_torch_dtype_uint8()) throw std::invalid_argument("codes must be uint8");
  return cast(Conversion::decode, codes, aoti_torch_dtype_float32(), format);
}

Tensor pack(Tensor codes, std::optional<Tensor> block_scales, const Format& format) {
  if (codes.dtype() != aoti_torch_dtype_uint8() || codes.sizes().size() != 2) {
    throw std::invalid_argument("the codes to pack must be a uint8 matrix");
  }
  validate_block_scales(block_scales, codes, format);
  codes.make_dense();
  if (block_scales) block_scales->make_dense();

  const i64 rows = codes.sizes()[0];
  const i64 depth = codes.sizes()[1];
  Tensor tiles = Tensor::empty(packed_shape(format, rows, depth), codes.dtype(), codes.device());
  const PackArguments arguments{codes.data<const u8>(),
                                block_scales ? block_scales->data<const u8>() : nullptr,
                                tiles.data<u8>(), rows, depth};
  if (codes.device().is_cpu()) {
    parallel_for(tile_count(rows, depth), kElementsPerThread / kTileRows / kTileDepth,
                 [&](i64 first, i64 end) { cpu::pack(format, arguments, first, end); });
  } else if (tiles.count() > 0) {
    const i64 chunks = tile_count(rows, depth) * kChunks;
    if (!convert_on_gpu(Conversion::pack, format, codes.device(), chunks, &arguments)) {
      if (block_scales) block_scales = block_scales->copied_to(cpu_device());
      tiles.copy_from(pack(codes.copied_to(cpu_device()), std::move(block_scales), format));
    }
  }
  return tiles;
}

}  // namespace fpx::ops
