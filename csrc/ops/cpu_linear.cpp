#include <vector>

#include "csrc/cpu/epilogue.h"
#include "csrc/ops/execution.h"
#include "csrc/ops/linear_call.h"
#include "csrc/ops/matrix.h"
#include "csrc/ops/round_tokens.h"

namespace fpx::ops {
namespace {

// Below this many weights times tokens, waking a thread costs more than it saves.
constexpr i64 kWorkPerThread = i64{1} << 16;

// The tensor itself, if it is that already.
Tensor as_cpu_floats(const Tensor& tensor) {
  Tensor floats = tensor.device().is_cpu() ? tensor.alias() : tensor.copied_to(Device::cpu());
  if (floats.dtype() != aoti_torch_dtype_float32())
    floats.rebind_to_copy(aoti_torch_dtype_float32());
  return floats;
}

void add_low_rank(const LowRank& term, const Tensor& out) {
  const Tensor up = as_cpu_floats(term.up);
  const i64 size_n = up.sizes().front();
  const i64 rank = up.sizes().back();
  const Tensor matrix = out.view(dims(out.count() / size_n, size_n), dims(size_n, 1));
  check(aoti_torch_cpu_addmm_out(matrix.handle(), matrix.handle(), as_cpu_floats(term.low).handle(),
                                 up.view(dims(rank, size_n), dims(1, rank)).handle(), 1, 1),
        "add a low-rank term");
}

// By the call's weight at that index.
void multiply(const LinearCall& call, Tensor& x, std::size_t index, const Tensor& out) {
  const Weight& weight = call.weights[index];
  const std::optional<Tensor>& bias = call.biases[index];
  const std::optional<Tensor> wide_bias = bias ? std::optional(as_cpu_floats(*bias)) : std::nullopt;
  const i64 stride = make_matrix(x, 1);
  const cpu::Linear linear(
      weight.on_cpu(),
      {x.data<const float>(), stride, x.count() / weight.size_k(),
       wide_bias ? wide_bias->data<const float>() : nullptr, out.data<float>()},
      thread_count());
  const i64 job_work = ceil_div(out.count(), linear.jobs()) * weight.size_k();
  parallel_for(linear.jobs(), ceil_div(kWorkPerThread, job_work),
               [&](i64 first, i64 end) { linear.run(first, end); });
  if (const LowRank* const term = call.low_rank(index)) add_low_rank(*term, out);
}

void multiply_and_concatenate(const LinearCall& call, Tensor& x, const Tensor& out) {
  const Problem problem = call.problem();
  for (std::size_t i = 0; i < call.weights.size(); ++i) {
    const Tensor product = Tensor::empty(call.shape(i), x.dtype(), x.device());
    multiply(call, x, i, product);
    out.view(product.sizes(), out.strides(), problem.first_column(i)).copy_from(product);
  }
}

}  // namespace

void finish_on_cpu(const LinearCall& call, std::span<const Tensor> operands, const Tensor& out,
                   const Tensor* out_scales) {
  std::optional<Tensor> gate;
  std::optional<Tensor> residual;
  LinearCall wide = call;
  wide.x_scales = nullptr;
  if (call.gate) wide.gate = &gate.emplace(as_cpu_floats(*call.gate));
  if (call.residual) wide.residual = &residual.emplace(as_cpu_floats(*call.residual));
  const Tensor first = as_cpu_floats(operands.front());
  const Tensor last = as_cpu_floats(operands.back());
  const EpilogueArguments arguments{
      {first.data(), last.data()}, first.data(), call.size_m(), wide.fused()};
  const i64 size_n = out.sizes().back();
  parallel_for(arguments.size_m, ceil_div(kWorkPerThread / 16, size_n), [&](i64 begin, i64 end) {
    cpu::finish(call.epilogue, arguments, size_n, begin, end);
  });
  if (out_scales != nullptr) {
    round_on_cpu(first, call.output, out, *out_scales);
  } else if (first.data() != out.data()) {
    out.copy_from(first);
  }
}

void run_on_cpu(const LinearCall& call, std::span<const Tensor> outputs) {
  if (call.margins.total() > 0) {
    LinearCall inner = call;
    inner.margins = {};
    const Tensor& whole = outputs.front();
    const Tensor out = Tensor::empty(call.shape(0), whole.dtype(), whole.device());
    run_on_cpu(inner, {&out, 1});
    whole.view(out.sizes(), whole.strides(), call.margins.left).copy_from(out);
    return;
  }
  Tensor x = call.input == InputType::same ? as_cpu_floats(call.x) : call.widened_x();
  if (call.norm != nullptr) {
    x.rebind_to_copy(x.dtype());
    normalize_on_cpu(*call.norm, x);
  }
  if (call.concatenates) {
    multiply_and_concatenate(call, x, outputs.front());
    return;
  }
  const bool is_plain = call.problem().is_plain();
  std::size_t weight = 0;
  const bool rounds = call.output != InputType::same;
  for (const Tensor& out : rounds ? outputs.first(1) : outputs) {
    std::vector<Tensor> operands;
    for (std::size_t i = 0; i < call.operands(); ++i, ++weight) {
      const bool can_use_out = i == 0 && out.dtype() == x.dtype();
      operands.push_back(can_use_out ? out.alias()
                                     : Tensor::empty(out.sizes(), x.dtype(), x.device()));
      multiply(call, x, weight, operands.back());
    }
    if (!is_plain) {
      finish_on_cpu(call, operands, out, rounds ? &outputs.back() : nullptr);
    } else if (call.dtype != Dtype::float32) {
      out.copy_from(operands.front());
    }
  }
}

}  // namespace fpx::ops
