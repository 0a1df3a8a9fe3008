#include "csrc/ops/packed_weight.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <utility>

#include "csrc/ops/execution.h"

namespace fpx::ops {

std::array<std::int64_t, 3> packed_shape(const Format& format, i64 rows, i64 depth) {
  return dims(ceil_div(rows, kTileRows), ceil_div(depth, kTileDepth), format.layout.tile_bytes());
}

void require_device(const Tensor& tensor, std::string_view name, Device of_weight) {
  if (tensor.device() != of_weight) {
    throw std::invalid_argument(fmt::format("the weight is on {}, but {} is on {}",
                                            of_weight.name(), name, tensor.device().name()));
  }
}

PackedWeight::PackedWeight(Tensor codes, Tensor scales, const Format& format, i64 depth)
    : codes_(std::move(codes)), scales_(std::move(scales)), format_(&format), depth_(depth) {
  if (codes_.dtype() != aoti_torch_dtype_uint8() || scales_.dtype() != aoti_torch_dtype_int32() ||
      scales_.sizes().size() != 1) {
    throw std::invalid_argument("codes must be uint8, and scales a vector of int32");
  }
  const auto expected = packed_shape(format, rows(), depth);
  if (depth < 0 || !std::ranges::equal(codes_.sizes(), expected)) {
    throw std::invalid_argument(
        fmt::format("the codes of a {} weight with N={} and K={} have shape {}, not {}",
                    format.name, rows(), depth, expected, codes_.sizes()));
  }
  require_device(scales_, "its scale", device());
  codes_.make_dense(16);
  scales_.make_dense(alignof(float));
}

Problem PackedWeight::problem(Dtype dtype, bool has_bias) const {
  return {format_, dtype, depth_, SegmentShapes({rows(), has_bias})};
}

cpu::Weight PackedWeight::on_cpu() const { return {format_, codes(), scales(), rows(), depth_}; }

Tensor PackedWeight::dequantize(Dtype dtype) const {
  if (device().is_cpu()) return dequantize_on_cpu(dtype);
  const auto allocate = [&] {
    return Tensor::empty(dims(rows(), depth_), torch_dtype(dtype), device());
  };
  if (rows() == 0 || depth_ == 0) return allocate();

  // The kernel comes first, so that its check has freed its own copy of the layer.
  const TorchCaller caller(device());
  const LoadedKernel* const kernel = caller.gpu().dequantizer(problem(dtype, false), caller);
  if (kernel == nullptr) return dequantize_with_aten(dtype);
  Tensor out = allocate();
  const DequantizeArguments arguments{codes(), scales(), out.data()};
  caller.launch(*kernel, 0, &arguments);
  return out;
}

Tensor PackedWeight::dequantize_on_cpu(Dtype dtype) const {
  Tensor out = Tensor::empty(dims(rows(), depth_), aoti_torch_dtype_float32(), device());
  const cpu::Weight weight = on_cpu();
  parallel_for(cpu::dequantize_jobs(weight), 1, [&, to = out.data<float>()](i64 first, i64 end) {
    cpu::dequantize(weight, to, first, end);
  });
  if (dtype != Dtype::float32) out.rebind_to_copy(torch_dtype(dtype));
  return out;
}

Tensor PackedWeight::dequantize_with_aten(Dtype dtype) const {
  Tensor out = Tensor::empty(dims(rows(), depth_), torch_dtype(dtype), device());
  // The callee owns what the stack holds.
  const auto lend = [](const Tensor& tensor) {
    return std::bit_cast<StableIValue>(tensor.view(tensor.sizes(), tensor.strides()).release());
  };
  std::array stack{lend(out), lend(codes_), lend(scales_), StableIValue{index_of(*format_)}};
  check(torch_call_dispatcher("fpx::dequantize_with_aten", "", stack.data(), kTorch210),
        "dequantize a weight");
  return out;
}

}  // namespace fpx::ops
