#include "csrc/ops/experts.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <stdexcept>

namespace fpx::ops {
namespace {

constexpr i64 kMaxSlots = 256;

void validate_routing(const ExpertsCall& call) {
  require_device(call.index, "the index", call.weight.device());
  const std::int32_t type = call.index.dtype();
  if (call.index.sizes().size() != 2 || call.slots() > kMaxSlots ||
      (type != aoti_torch_dtype_int64() && type != aoti_torch_dtype_int32())) {
    throw std::invalid_argument(fmt::format(
        "the index must be int64 or int32, with a row of at most {} experts for each token",
        kMaxSlots));
  }
  if (!call.routing_weights) return;
  require_device(*call.routing_weights, "the routing's weight", call.weight.device());
  if (!std::ranges::equal(call.routing_weights->sizes(), call.index.sizes())) {
    throw std::invalid_argument(fmt::format("the index has shape {}, but the routing weights {}",
                                            call.index.sizes(), call.routing_weights->sizes()));
  }
}

void validate_operands(const ExpertsCall& call) {
  const Weight& weight = call.weight;
  if (call.size_n < 1 || call.size_n > weight.size_n() || weight.size_k() < 1 ||
      weight.size_n() % call.expert_rows() != 0) {
    throw std::invalid_argument(
        fmt::format("a weight of {} rows and K={} does not hold whole experts of N={}",
                    weight.size_n(), weight.size_k(), call.size_n));
  }
  if (call.operands() > 1 && call.size_n % (call.operands() * kTileN) != 0) {
    throw std::invalid_argument(fmt::format("for a GLU, 32 must divide N={}", call.size_n));
  }
  require_device(call.x, "the input", weight.device());
  if (!std::ranges::equal(call.x.sizes(), dims(call.tokens(), weight.size_k())) &&
      !std::ranges::equal(call.x.sizes(), dims(call.tokens(), call.slots(), weight.size_k()))) {
    throw std::invalid_argument(
        fmt::format("the weight has K={} and the index has shape {}, but the input has shape {}",
                    weight.size_k(), call.index.sizes(), call.x.sizes()));
  }
  const DtypeInfo& dtype = info(call.dtype());
  if (!call.bias) return;
  require_device(*call.bias, "the bias", weight.device());
  if (const auto shape = dims(call.experts(), call.size_n);
      !std::ranges::equal(call.bias->sizes(), shape) || call.bias->dtype() != call.x.dtype()) {
    throw std::invalid_argument(fmt::format("the bias must be {} of shape {}", dtype.name, shape));
  }
  call.bias->make_dense(dtype.bytes);
}

void make_routing_dense(const ExpertsCall& call) {
  if (call.index.dtype() != aoti_torch_dtype_int64()) {
    call.index.rebind_to_copy(aoti_torch_dtype_int64());
  }
  call.index.make_dense(alignof(i64));
  if (!call.routing_weights) return;
  Tensor& weights = *call.routing_weights;
  if (weights.dtype() != call.x.dtype() && weights.dtype() != aoti_torch_dtype_float32()) {
    weights.rebind_to_copy(aoti_torch_dtype_float32());
  }
  weights.make_dense(aoti_torch_dtype_element_size(weights.dtype()));
}

}  // namespace

Dtype ExpertsCall::dtype() const {
  const std::optional<Dtype> found = x.float_dtype();
  if (!found) throw std::invalid_argument("the input must be float16, bfloat16 or float32");
  return *found;
}

Tensor experts_linear(const ExpertsCall& call) {
  validate_routing(call);
  validate_operands(call);
  make_routing_dense(call);
  const auto allocate = [&](Sizes shape) {
    return Tensor::empty(shape, call.x.dtype(), call.x.device());
  };
  Tensor products = allocate(dims(call.tokens(), call.slots(), call.output_width()));
  std::optional<Tensor> sums;
  if (call.routing_weights) sums = allocate(dims(call.tokens(), call.output_width()));
  if (products.count() > 0) {
    const auto run = call.x.device().is_cpu() ? run_expert_by_expert : run_experts_on_gpu;
    run(call, products, sums ? &*sums : nullptr);
  } else if (sums) {
    check(aoti_torch_zero_(sums->handle()), "clear a tensor");
  }
  return sums ? *std::move(sums) : std::move(products);
}

}  // namespace fpx::ops
