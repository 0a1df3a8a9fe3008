#include "csrc/ops/linear_call.h"

#include <array>
#include <bit>

#include "csrc/ops/matrix.h"

namespace fpx::ops {

Shape LinearCall::shape(std::size_t weight) const {
  Shape sizes(x.sizes());
  sizes.back() = weights[weight].size_n();
  return sizes;
}

Problem LinearCall::problem() const {
  Problem all = weights.front().problem(dtype, biases.front().has_value());
  for (std::size_t i = 1; i < weights.size(); ++i) {
    all.segments.push_back({weights[i].size_n(), biases[i].has_value()});
  }
  all.epilogue = epilogue;
  all.input = input;
  all.has_gate = gate != nullptr;
  all.has_residual = residual != nullptr;
  all.concatenates = concatenates;
  all.output = output;
  all.has_low_rank = !low_ranks.empty();
  all.margins = margins;
  if (norm != nullptr) all.norm = norm->norm;
  return all;
}

EpilogueInputs LinearCall::fused() const {
  const auto stride_of = [](Tensor& tensor) {
    const i64 size_n = tensor.sizes().back();
    if (size_n % 8 == 0) return make_matrix(tensor, 8);
    tensor.make_dense(16);
    return size_n;
  };
  EpilogueInputs all{};
  if (x_scales != nullptr) {
    x_scales->make_dense(alignof(float));
    all.x_scales = x_scales->data<const float>();
  }
  if (residual != nullptr) {
    all.residual_stride = stride_of(*residual);
    all.residual = residual->data();
  }
  if (gate != nullptr) {
    all.gate_stride = stride_of(*gate);
    all.gate = gate->data();
    all.gate_tokens = size_m() / gate->sizes().front();
  }
  return all;
}

InputNorm LinearCall::input_norm() const {
  if (norm == nullptr) return {};
  InputNorm all{as_bits(norm->epsilon), {}};
  for (std::size_t i = 0; i < norm->operands.size(); ++i) {
    norm->operands[i].make_dense(16);
    all.operands[i] = norm->operands[i].data();
  }
  return all;
}

Tensor LinearCall::widened_x() const {
  x.make_dense();
  x_scales->make_dense(alignof(float));
  Tensor wide = Tensor::empty(x.sizes(), aoti_torch_dtype_float32(), x.device());
  const auto steps = dims(x.count() / kStepK, 2, 8);
  wide.view(steps, dims(kStepK, 8, 1)).copy_from(x.view(steps, dims(kStepK, 1, 2)));
  // The callee owns what the stack holds, and leaves its result there.
  std::array stack{
      std::bit_cast<StableIValue>(wide.view(dims(size_m(), size_k()), dims(size_k(), 1)).release()),
      std::bit_cast<StableIValue>(x_scales->view(dims(size_m(), 1), dims(1, 1)).release())};
  check(torch_call_dispatcher("aten::mul_", "Tensor", stack.data(), kTorch210), "scale the input");
  const Tensor result(std::bit_cast<AtenTensorHandle>(stack[0]));
  return wide;
}

}  // namespace fpx::ops
