// The experts op with the routing on the host: the CPU's way, and a GPU's last resort.
#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <vector>

#include "csrc/ops/experts.h"
#include "csrc/ops/linear_call.h"
#include "csrc/ops/matrix.h"

namespace fpx::ops {
namespace {

Tensor on_host(const Tensor& tensor, std::int32_t dtype) {
  if (tensor.device().is_cpu() && tensor.dtype() == dtype) return tensor.alias();
  Tensor copy = Tensor::empty(tensor.sizes(), dtype, Device::cpu());
  copy.copy_from(tensor);
  return copy;
}

Tensor row_numbers(const std::vector<i64>& pairs, i64 pairs_per_row, Device device) {
  Tensor rows = Tensor::empty(dims(std::ssize(pairs)), aoti_torch_dtype_int64(), Device::cpu());
  std::ranges::transform(pairs, rows.data<i64>(), [&](i64 pair) { return pair / pairs_per_row; });
  return device.is_cpu() ? std::move(rows) : rows.copied_to(device);
}

// Calls an ATen op of the form (self, dim, tensors...) along the rows.
template <class... Tensors>
Tensor along_rows(const char* name, const Tensor& self, const Tensors&... tensors) {
  // The callee owns what the stack holds, and leaves its result there.
  const auto lend = [](const Tensor& tensor) {
    return std::bit_cast<StableIValue>(tensor.alias().release());
  };
  std::array stack{lend(self), StableIValue{0}, lend(tensors)...};
  check(torch_call_dispatcher(name, "", stack.data(), kTorch210), "move an expert's tokens");
  return Tensor(std::bit_cast<AtenTensorHandle>(stack[0]));
}

Tensor multiply_by_expert(const ExpertsCall& call, i64 expert, Tensor x) {
  const i64 width = call.output_width();
  std::vector<Weight> weights;
  std::vector<std::optional<Tensor>> biases(call.operands());
  for (i64 i = 0; i < call.operands(); ++i) {
    weights.push_back(call.weight.rows(expert * call.expert_rows() + i * width, width));
    if (!call.bias) continue;
    biases[i] = call.bias->view(dims(width), dims(1), expert * call.size_n + i * width);
  }
  const LinearCall linear{x, weights, biases, call.dtype(), call.epilogue};
  Tensor out = Tensor::empty(linear.shape(0), x.dtype(), x.device());
  (x.device().is_cpu() ? run_on_cpu : run_on_gpu)(linear, {&out, 1});
  return out;
}

void multiply_pairs(const ExpertsCall& call, const Tensor& products) {
  const Tensor index = on_host(call.index, call.index.dtype());
  const std::span experts(index.data<const i64>(), index.count());
  std::map<i64, std::vector<i64>> pairs_of;
  const i64 count = call.experts();
  for (i64 pair = 0; pair < std::ssize(experts); ++pair) {
    if (experts[pair] >= 0 && experts[pair] < count) pairs_of[experts[pair]].push_back(pair);
  }

  const i64 size_k = call.weight.size_k();
  const i64 stride = make_matrix(call.x, 1);
  const Tensor x = call.x.view(dims(call.x.count() / size_k, size_k), dims(stride, 1));
  const i64 width = call.output_width();
  const Tensor out = products.view(dims(index.count(), width), dims(width, 1));
  check(aoti_torch_zero_(out.handle()), "clear a tensor");
  for (const auto& [expert, pairs] : pairs_of) {
    const Tensor rows = row_numbers(pairs, call.shares_x() ? call.slots() : 1, x.device());
    along_rows("aten::index_copy_", out, row_numbers(pairs, 1, x.device()),
               multiply_by_expert(call, expert, along_rows("aten::index_select", x, rows)));
  }
}

void sum_on_host(const ExpertsCall& call, const Tensor& products, const Tensor& out) {
  const std::int32_t float32 = aoti_torch_dtype_float32();
  const Tensor index = on_host(call.index, call.index.dtype());
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only such a call has a sum
  const Tensor weights = on_host(*call.routing_weights, float32);
  const Tensor terms = on_host(products, float32);
  const Tensor sums = Tensor::empty(out.sizes(), float32, Device::cpu());
  const i64* const experts = index.data<const i64>();
  const auto* const factors = weights.data<const float>();
  const auto* const from = terms.data<const float>();
  auto* const to = sums.data<float>();
  const i64 width = call.output_width();
  const i64 count = call.experts();
  constexpr i64 kTokensPerThread = 16;
  parallel_for(call.tokens(), kTokensPerThread, [&](i64 first, i64 end) {
    std::fill(to + first * width, to + end * width, 0.F);
    for (i64 pair = first * call.slots(); pair < end * call.slots(); ++pair) {
      if (experts[pair] < 0 || experts[pair] >= count) continue;
      float* const sum = to + pair / call.slots() * width;
      for (i64 i = 0; i < width; ++i) sum[i] += factors[pair] * from[pair * width + i];
    }
  });
  out.copy_from(sums);
}

}  // namespace

void run_expert_by_expert(const ExpertsCall& call, const Tensor& products, const Tensor* sums) {
  multiply_pairs(call, products);
  if (sums != nullptr) sum_on_host(call, products, *sums);
}

}  // namespace fpx::ops
