#include "csrc/ops/conversions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <stdexcept>

#include "csrc/cpu/conversions.h"
#include "csrc/ops/execution.h"
#include "csrc/ops/weight.h"

namespace fpx::ops {
namespace {

constexpr i64 kElementsPerThread = i64{1} << 15;

// False if the kernel failed its check, of which the user has been warned. The CPU then serves.
bool convert_on_gpu(Kind conversion, const Format& format, Dtype dtype, Device device, i64 items,
                    const void* arguments) {
  const TorchCaller caller(device);
  const LoadedKernel* const kernel = caller.gpu().converter(conversion, format, dtype, caller);
  if (kernel != nullptr) caller.launch(*kernel, items, arguments);
  return kernel != nullptr;
}

Tensor cast(Kind conversion, Tensor& in, std::int32_t out_dtype, const Format& format) {
  in.make_dense(in.device().is_cpu() ? 1 : 16);
  const Dtype dtype = in.float_dtype().value_or(Dtype::float32);
  Tensor out = Tensor::empty(in.sizes(), out_dtype, in.device());
  const CastArguments arguments{in.data(), out.data(), in.count()};
  if (in.device().is_cpu()) {
    parallel_for(arguments.count, kElementsPerThread, [&](i64 first, i64 end) {
      if (conversion == Kind::encode) {
        cpu::encode(format, dtype, arguments, first, end);
      } else {
        cpu::decode(format, arguments, first, end);
      }
    });
  } else if (arguments.count > 0 &&
             !convert_on_gpu(conversion, format, dtype, in.device(), arguments.count, &arguments)) {
    Tensor on_cpu = in.copied_to(Device::cpu());
    out.copy_from(cast(conversion, on_cpu, out_dtype, format));
  }
  return out;
}

// Checks a tensor of block scales or zeros, and makes it dense.
void prepare_scales(std::optional<Tensor>& scales, std::string_view name, ScaleType type,
                    const Tensor& codes, const Format& format) {
  if (scales.has_value() != (type != ScaleType::none)) {
    throw std::invalid_argument(
        fmt::format("{} {} {}", format.name, scales ? "has no" : "needs", name));
  }
  if (!scales) return;
  const Layout& layout = format.layout;
  const i64 size_k = codes.sizes()[1];
  const bool are_bytes = bytes_of(type) <= 1;
  const std::int32_t dtype =
      are_bytes ? aoti_torch_dtype_uint8() : torch_dtype(find_dtype(name_of(type)));
  const auto expected =
      dims(codes.sizes()[0], layout.has_records() ? ceil_div(size_k, kTileK) * layout.record_bytes()
                                                  : ceil_div(size_k, layout.group_size));
  if (scales->dtype() != dtype || !std::ranges::equal(scales->sizes(), expected)) {
    throw std::invalid_argument(fmt::format("{} must be {} of shape {}", name,
                                            are_bytes ? "uint8" : name_of(type), expected));
  }
  require_device(*scales, "its block scale", codes.device());
  scales->make_dense();
}

std::optional<Tensor> copy_on_cpu(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(tensor->copied_to(Device::cpu())) : std::nullopt;
}

}  // namespace

Tensor encode(Tensor values, const Format& format) {
  if (!values.float_dtype()) {
    throw std::invalid_argument("the values to encode must be float16, bfloat16 or float32");
  }
  return cast(Kind::encode, values, aoti_torch_dtype_uint8(), format);
}

Tensor decode(Tensor codes, const Format& format) {
  if (codes.dtype() != aoti_torch_dtype_uint8()) throw std::invalid_argument("codes must be uint8");
  return cast(Kind::decode, codes, aoti_torch_dtype_float32(), format);
}

Tensor pack(Tensor codes, std::optional<Tensor> block_scales, std::optional<Tensor> zeros,
            const Format& format) {
  if (codes.dtype() != aoti_torch_dtype_uint8() || codes.sizes().size() != 2) {
    throw std::invalid_argument("the codes to pack must be a uint8 matrix");
  }
  require_in_order(format, "pack");
  const Layout& layout = format.layout;
  prepare_scales(block_scales, "block scales", layout.block_scale, codes, format);
  prepare_scales(zeros, "zeros", layout.has_two_levels() ? ScaleType::none : layout.zero_type(),
                 codes, format);
  codes.make_dense();

  const i64 size_n = codes.sizes()[0];
  const i64 size_k = codes.sizes()[1];
  Tensor tiles = Tensor::empty(packed_shape(format, size_n, size_k), codes.dtype(), codes.device());
  const PackArguments arguments{codes.data<const u8>(),
                                address_of(block_scales),
                                address_of(zeros),
                                tiles.data<u8>(),
                                size_n,
                                size_k};
  if (codes.device().is_cpu()) {
    parallel_for(tile_count(size_n, size_k), kElementsPerThread / kTileN / kTileK,
                 [&](i64 first, i64 end) { cpu::pack(format, arguments, first, end); });
  } else if (tiles.count() > 0) {
    const i64 chunks = tile_count(size_n, size_k) * kChunks;
    if (!convert_on_gpu(Kind::pack, format, Dtype::float32, codes.device(), chunks, &arguments)) {
      tiles.copy_from(pack(codes.copied_to(Device::cpu()), copy_on_cpu(block_scales),
                           copy_on_cpu(zeros), format));
    }
  }
  return tiles;
}

}  // namespace fpx::ops
