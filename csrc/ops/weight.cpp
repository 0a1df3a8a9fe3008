#include "csrc/ops/weight.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace fpx::ops {
namespace {

TensorShape shape_of(const Tensor& tensor) {
  const std::optional<Dtype> dtype = tensor.float_dtype();
  const ScaleType otherwise =
      tensor.dtype() == aoti_torch_dtype_int8() ? ScaleType::int8 : ScaleType::none;
  return {dtype ? scale_type_of(*dtype) : otherwise,
          static_cast<int>(aoti_torch_dtype_element_size(tensor.dtype())), tensor.sizes(),
          tensor.strides(), tensor.is_aligned(16)};
}

Tensor dequantize_on_cpu(const cpu::Weight& weight, Dtype dtype) {
  Tensor out =
      Tensor::empty(dims(weight.size_n, weight.size_k), aoti_torch_dtype_float32(), Device::cpu());
  auto* const to = out.data<float>();
  parallel_for(ceil_div(weight.size_n, cpu::kBlockN), 1, [&](i64 first_block, i64 end_block) {
    const i64 first = first_block * cpu::kBlockN;
    cpu::dequantize(weight, first, std::min(end_block * cpu::kBlockN, weight.size_n),
                    to + first * weight.size_k);
  });
  if (dtype != Dtype::float32) out.rebind_to_copy(torch_dtype(dtype));
  return out;
}

}  // namespace

void require_device(const Tensor& tensor, std::string_view name, Device of_weight) {
  if (tensor.device() != of_weight) {
    throw std::invalid_argument(fmt::format("the weight is on {}, but {} is on {}",
                                            of_weight.name(), name, tensor.device().name()));
  }
}

Weight::Weight(const WeightSpec& spec, i64 size_k, Tensor codes, std::optional<Tensor> scales,
               std::optional<Tensor> block_scales, std::optional<Tensor> zeros)
    : codes_(std::move(codes)),
      scales_(std::move(scales)),
      block_scales_(std::move(block_scales)),
      zeros_(std::move(zeros)) {
  if (spec.is_tiled()) codes_.make_dense(16);
  if (spec.packing == Packing::own && scales_) scales_->make_dense(alignof(float));
  const auto shape = [&](const std::optional<Tensor>& part) -> std::optional<TensorShape> {
    if (!part) return std::nullopt;
    require_device(*part, "its scale", device());
    return shape_of(*part);
  };
  const WeightShapes shapes{shape_of(codes_), shape(scales_), shape(block_scales_), shape(zeros_)};
  view_ = {describe_weight(spec, size_k, shapes),
           {codes_.data<const u8>(), address_of(scales_), address_of(block_scales_),
            address_of(zeros_)}};
  if (!spec.format->is_permuted) return;
  const auto shape_in_order = packed_shape(*view_.format, size_n(), size_k);
  const auto [n_tiles, k_tiles, bytes] = shape_in_order;
  order_ = codes_.view(dims(k_tiles, bytes), dims(bytes, 1), n_tiles * k_tiles * bytes);
  codes_ = codes_.view(shape_in_order, codes_.strides());
}

Weight Weight::rows(i64 first, i64 count) const {
  const Sizes strides = codes_.strides();
  const i64 tile_row_bytes = codes_.sizes()[1] * codes_.sizes()[2];
  return {WeightSpec(view_.format->name), size_k(),
          codes_.view(packed_shape(*view_.format, count, size_k()), strides,
                      first / kTileN * tile_row_bytes),
          scales_.value().view(dims(count), dims(1), first)};  // NOLINT(*-optional-access)
}

Weight Weight::copied_to_cpu() const {
  auto scales = scales_ ? std::optional(scales_->copied_to(Device::cpu())) : std::nullopt;
  return {WeightSpec(view_.format->name), size_k(), codes_.copied_to(Device::cpu()),
          std::move(scales)};
}

Tensor Weight::dequantize(Dtype dtype) const {
  if (device().is_cpu()) return dequantize_on_cpu(view_, dtype);
  const auto allocate = [&] {
    return Tensor::empty(dims(size_n(), size_k()), torch_dtype(dtype), device());
  };
  if (size_n() == 0 || size_k() == 0) return allocate();

  // The kernel comes first, so that its check has freed its own copy of the layer.
  const TorchCaller caller(device());
  const LoadedKernel* const kernel = caller.gpu().dequantizer(problem(dtype, false), caller);
  if (kernel == nullptr) return dequantize_slowly(dtype);
  Tensor out = allocate();
  const DequantizeArguments<1> arguments{
      out.data(), nullptr, nullptr, nullptr, {{data(), nullptr, 0, size_n(), 0}}};
  caller.launch(*kernel, size_n(), &arguments);
  return out;
}

Tensor Weight::dequantize_slowly(Dtype dtype) const {
  Tensor out = Tensor::empty(dims(size_n(), size_k()), torch_dtype(dtype), device());
  if (view_.storage.is_foreign() || !scales_) {
    dequantize_through_cpu(out);
  } else {
    dequantize_with_aten(*scales_, out);
  }
  return out;
}

// The parts keep their strides, because the gaps in them move too.
void Weight::dequantize_through_cpu(const Tensor& out) const {
  const auto to_cpu = [](const Tensor& part) {
    const i64 last =
        std::inner_product(part.sizes().begin(), part.sizes().end(), part.strides().begin(), i64{0},
                           std::plus{}, [](i64 size, i64 stride) { return (size - 1) * stride; });
    return part.view(dims(last + 1), dims(1)).copied_to(Device::cpu());
  };
  const auto maybe_to_cpu = [&](const std::optional<Tensor>& part) {
    return part ? std::optional(to_cpu(*part)) : std::nullopt;
  };
  const Tensor codes = to_cpu(codes_);
  const std::array others{maybe_to_cpu(scales_), maybe_to_cpu(block_scales_), maybe_to_cpu(zeros_)};
  cpu::Weight copy = view_;
  copy.data = {codes.data<const u8>(), address_of(others[0]), address_of(others[1]),
               address_of(others[2])};
  out.copy_from(dequantize_on_cpu(copy, Dtype::float32));
}

void Weight::dequantize_with_aten(const Tensor& scales, const Tensor& out) const {
  // The callee owns what the stack holds.
  const auto lend = [](const Tensor& tensor) {
    return std::bit_cast<StableIValue>(tensor.alias().release());
  };
  std::array stack{lend(out), lend(codes_), lend(scales), StableIValue{view_.format->index}};
  check(torch_call_dispatcher("fpx::dequantize_with_aten", "", stack.data(), kTorch210),
        "dequantize a weight");
}

}  // namespace fpx::ops
