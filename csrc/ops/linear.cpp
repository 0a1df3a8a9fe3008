#include "csrc/ops/linear.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace fpx::ops {
namespace {

void require_shape(const Tensor& tensor, std::string_view name, Sizes expected) {
  if (std::ranges::equal(tensor.sizes(), expected)) return;
  throw std::invalid_argument(
      fmt::format("{} must have shape {}, not {}", name, expected, tensor.sizes()));
}

void validate(const Tensor& x, Dtype dtype, const Weight& weight, std::optional<Tensor>& bias) {
  if (x.sizes().empty() || x.sizes().back() != weight.depth()) {
    throw std::invalid_argument(
        fmt::format("the weight has K={}, but the input has shape {}", weight.depth(), x.sizes()));
  }
  require_device(x, "the input", weight.device());
  if (!bias) return;
  require_device(*bias, "the bias", weight.device());
  if (!std::ranges::equal(bias->sizes(), dims(weight.rows()))) {
    throw std::invalid_argument(fmt::format("the weight has N={}, but the bias has shape {}",
                                            weight.rows(), bias->sizes()));
  }
  if (bias->dtype() != torch_dtype(dtype)) {
    throw std::invalid_argument(
        fmt::format("the input is {}, but the bias has another dtype", info(dtype).name));
  }
  bias->make_dense(info(dtype).bytes);
}

void validate_extras(const Products& products) {
  const Tensor& x = products.x;
  const auto require = [&](const Tensor& tensor, std::string_view name, Dtype dtype, Sizes shape) {
    require_device(tensor, name, x.device());
    require_shape(tensor, name, shape);
    if (tensor.dtype() == torch_dtype(dtype)) return;
    throw std::invalid_argument(fmt::format("{} must be {}", name, info(dtype).name));
  };
  if ((products.input == InputType::same) != (products.x_scales == nullptr)) {
    throw std::invalid_argument("an 8-bit input needs scales, and no other has them");
  }
  if (products.x_scales) {
    require(*products.x_scales, "the input's scale", Dtype::float32,
            x.sizes().first(x.sizes().size() - 1));
  } else if (x.dtype() != torch_dtype(products.dtype)) {
    throw std::invalid_argument(
        fmt::format("the input must be {}, or have 8 bits", info(products.dtype).name));
  }
  if (products.residual)
    require(*products.residual, "the residual", products.dtype, products.shape(0));
  if (!products.gate) return;
  const i64 runs = products.gate->sizes().empty() ? 1 : products.gate->sizes().front();
  require(*products.gate, "the gate", products.dtype, dims(runs, products.weights.front().rows()));
  const i64 tokens = products.tokens();
  if ((tokens > 0 && (runs == 0 || tokens % runs != 0)) || !std::in_range<u32>(tokens)) {
    throw std::invalid_argument(
        fmt::format("the gate's {} rows must divide M={}, which must be under 2^32", runs, tokens));
  }
}

void run(const Products& products, std::span<const Tensor> outputs) {
  (products.x.device().is_cpu() ? run_on_cpu : run_on_gpu)(products, outputs);
}

}  // namespace

Tensor linear(Tensor x, const Weight& weight, std::optional<Tensor> bias) {
  const std::optional<Dtype> dtype = x.float_dtype();
  if (!dtype) throw std::invalid_argument("the input must be float16, bfloat16 or float32");
  validate(x, *dtype, weight, bias);
  const Products products{x, {&weight, 1}, {&bias, 1}, *dtype};
  Tensor out = Tensor::empty(products.shape(0), x.dtype(), x.device());
  if (x.count() > 0 && weight.rows() > 0) {
    run(products, {&out, 1});
  } else if (bias) {
    out.copy_from(*bias);
  } else {
    check(aoti_torch_zero_(out.handle()), "clear a tensor");
  }
  return out;
}

InputType input_of(const Tensor& x) {
  if (x.dtype() == aoti_torch_dtype_float8_e4m3fn()) return InputType::e4m3;
  if (x.dtype() == aoti_torch_dtype_float8_e4m3fnuz()) return InputType::e4m3_fnuz;
  return x.dtype() == aoti_torch_dtype_int8() ? InputType::int8 : InputType::same;
}

std::vector<Tensor> fused_linear(const Products& products) {
  if (products.weights.empty()) throw std::invalid_argument("there is no weight");
  for (std::size_t i = 0; i < products.weights.size(); ++i) {
    validate(products.x, products.dtype, products.weights[i], products.biases[i]);
  }
  validate(products.problem());
  validate_extras(products);
  std::vector<Tensor> outputs;
  for (std::size_t i = 0; i < products.weights.size(); i += products.operands()) {
    outputs.push_back(
        Tensor::empty(products.shape(i), torch_dtype(products.dtype), products.x.device()));
  }
  if (products.tokens() > 0) run(products, outputs);
  return outputs;
}

}  // namespace fpx::ops
