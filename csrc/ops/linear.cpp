#include "csrc/ops/linear.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "codegen/config.h"

namespace fpx::ops {
namespace {

void require_shape(const Tensor& tensor, std::string_view name, Sizes expected) {
  if (std::ranges::equal(tensor.sizes(), expected)) return;
  throw std::invalid_argument(
      fmt::format("{} must have shape {}, not {}", name, expected, tensor.sizes()));
}

void validate(const Tensor& x, Dtype dtype, const Weight& weight, std::optional<Tensor>& bias) {
  if (x.sizes().empty() || x.sizes().back() != weight.size_k()) {
    throw std::invalid_argument(
        fmt::format("the weight has K={}, but the input has shape {}", weight.size_k(), x.sizes()));
  }
  require_device(x, "the input", weight.device());
  if (!bias) return;
  require_device(*bias, "the bias", weight.device());
  if (!std::ranges::equal(bias->sizes(), dims(weight.size_n()))) {
    throw std::invalid_argument(fmt::format("the weight has N={}, but the bias has shape {}",
                                            weight.size_n(), bias->sizes()));
  }
  if (bias->dtype() != torch_dtype(dtype)) {
    throw std::invalid_argument(
        fmt::format("the input is {}, but the bias has another dtype", info(dtype).name));
  }
  bias->make_dense(info(dtype).bytes);
}

void validate_fused_operands(const LinearCall& call) {
  const Tensor& x = call.x;
  const auto require = [&](const Tensor& tensor, std::string_view name, Dtype dtype, Sizes shape) {
    require_device(tensor, name, x.device());
    require_shape(tensor, name, shape);
    if (tensor.dtype() == torch_dtype(dtype)) return;
    throw std::invalid_argument(fmt::format("{} must be {}", name, info(dtype).name));
  };
  if ((call.input == InputType::same) != (call.x_scales == nullptr)) {
    throw std::invalid_argument("an 8-bit input needs scales, and no other has them");
  }
  if (call.x_scales) {
    require(*call.x_scales, "the input's scale", Dtype::float32,
            x.sizes().first(x.sizes().size() - 1));
  } else if (x.dtype() != torch_dtype(call.dtype)) {
    throw std::invalid_argument(
        fmt::format("the input must be {}, or have 8 bits", info(call.dtype).name));
  }
  if (call.norm) validate(*call.norm, x, 1, call.size_k());
  if (call.residual) require(*call.residual, "the residual", call.dtype, call.shape(0));
  for (std::size_t i = 0; i < call.low_ranks.size(); ++i) {
    LowRank* const term = call.low_rank(i);
    if (term == nullptr) continue;
    const i64 rank = term->up.sizes().empty() ? 0 : term->up.sizes().back();
    if (rank < 1 || rank % kRankStep != 0 || rank > kMaxFusedExtent) {
      throw std::invalid_argument(
          fmt::format("a rank must be a multiple of {} up to 2^22, not {}", kRankStep, rank));
    }
    require(term->low, "a term's low", call.dtype, dims(call.size_m(), rank));
    require(term->up, "a term's up", call.dtype, dims(call.weights[i].size_n(), rank));
    term->up.make_dense(16);
  }
  if (!call.gate) return;
  const i64 runs = call.gate->sizes().empty() ? 1 : call.gate->sizes().front();
  require(*call.gate, "the gate", call.dtype, dims(runs, call.weights.front().size_n()));
  const i64 size_m = call.size_m();
  if ((size_m > 0 && (runs == 0 || size_m % runs != 0)) || !std::in_range<u32>(size_m)) {
    throw std::invalid_argument(
        fmt::format("the gate's {} rows must divide M={}, which must be under 2^32", runs, size_m));
  }
}

void run(const LinearCall& call, std::span<const Tensor> outputs) {
  (call.x.device().is_cpu() ? run_on_cpu : run_on_gpu)(call, outputs);
}

}  // namespace

Tensor linear(Tensor x, const Weight& weight, std::optional<Tensor> bias) {
  const std::optional<Dtype> dtype = x.float_dtype();
  if (!dtype) throw std::invalid_argument("the input must be float16, bfloat16 or float32");
  validate(x, *dtype, weight, bias);
  const LinearCall call{x, {&weight, 1}, {&bias, 1}, *dtype};
  Tensor out = Tensor::empty(call.shape(0), x.dtype(), x.device());
  if (x.count() > 0 && weight.size_n() > 0) {
    run(call, {&out, 1});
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

std::vector<Tensor> fused_linear(const LinearCall& call) {
  if (call.weights.empty()) throw std::invalid_argument("there is no weight");
  for (std::size_t i = 0; i < call.weights.size(); ++i) {
    validate(call.x, call.dtype, call.weights[i], call.biases[i]);
  }
  const Problem problem = call.problem();
  validate(problem);
  validate_fused_operands(call);
  const bool rounds = call.output != InputType::same;
  std::vector<Tensor> outputs;
  for (std::size_t i = 0; i < call.weights.size(); ++i) {
    if (call.output_of(i) < outputs.size()) continue;
    Shape shape = call.shape(i);
    shape.back() = problem.output_width(i);
    outputs.push_back(Tensor::empty(
        shape, rounds ? torch_dtype(call.output) : torch_dtype(call.dtype), call.x.device()));
  }
  if (rounds) {
    outputs.push_back(Tensor::empty(call.x.sizes().first(call.x.sizes().size() - 1),
                                    aoti_torch_dtype_float32(), call.x.device()));
  }
  if (call.size_m() > 0) run(call, outputs);
  return outputs;
}

}  // namespace fpx::ops
