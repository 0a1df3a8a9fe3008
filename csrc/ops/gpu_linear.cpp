#include <algorithm>
#include <stdexcept>

#include "csrc/ops/execution.h"
#include "csrc/ops/linear_call.h"
#include "csrc/ops/matrix.h"
#include "csrc/ops/round_tokens.h"
#include "csrc/ops/vendor_linear.h"
#include "csrc/runtime/launch.h"

namespace fpx::ops {
namespace {

// For a launch that starts at this token.
EpilogueInputs skip_tokens(EpilogueInputs fused, i64 token) {
  if (fused.x_scales) fused.x_scales += token;
  if (fused.residual) fused.residual = fused.residuals<u16>(token);
  fused.first_token = token;
  return fused;
}

class GpuLinear final : public TorchCaller {
 public:
  GpuLinear(const LinearCall& call, std::span<const Tensor> outputs)
      : TorchCaller(call.x.device()), call_(call), outputs_(outputs), problem_(call.problem()) {}

  void plan_and_run() const { run(gpu().plan(problem_, call_.size_m(), *this)); }

  bool allows_timing() const override { return !wants_determinism(); }
  bool wants_tuning() const override { return call_.autotunes; }

  bool vendor_accepts(const LoadedPlan& plan) const override {
    return run_vendor_plan(plan, call_, problem_, outputs_, *this);
  }

  void run(const LoadedPlan& plan) const override {
    if (plan.path == Kind::vendor_gemm && call_.norm != nullptr) {
      run_after_norm();
      return;
    }
    if (plan.path == Kind::vendor_gemm) {
      if (run_vendor_plan(plan, call_, problem_, outputs_, *this)) return;
      throw std::runtime_error(
          "torch failed to multiply two 8-bit matrices; its log gives the cause");
    }
    if (call_.output == InputType::same) {
      run_fused(*plan.kernels.front(), outputs_);
      return;
    }
    const Tensor values = Tensor::empty(call_.shape(0), torch_dtype(call_.dtype), call_.x.device());
    run_fused(*plan.kernels.front(), {&values, 1});
    round(*plan.kernels.back(), values);
  }

  std::span<const u8> activations() const override {
    const i64 items = (call_.size_m() - 1) * make_matrix(call_.x, 1) + call_.size_k();
    return {call_.x.data<u8>(), static_cast<std::size_t>(items * problem_.input_bytes())};
  }

 private:
  // For want of a working small-M kernel. The kernel that rounds tokens also gives them unrounded.
  void run_after_norm() const {
    NormCall norm{call_.norm->norm, call_.norm->epsilon, {}};
    norm.norm.keeps_values = true;
    for (const Tensor& operand : call_.norm->operands) norm.operands.push_back(operand.alias());
    std::vector<Tensor> parts;
    parts.push_back(call_.x.alias());
    call_.x = std::move(round_tokens(std::move(parts), InputType::int8, std::move(norm)).back());
    LinearCall plain = call_;
    plain.norm = nullptr;
    run_on_gpu(plain, outputs_);
  }

  void run_fused(const LoadedKernel& kernel, std::span<const Tensor> outputs) const {
    const i64 max_tokens = kernel.launch.max_tokens();
    const int input_bytes = problem_.input_bytes();
    const i64 stride = make_matrix(call_.x, problem_.size_k % 8 == 0 ? 16 / input_bytes : 1);
    const EpilogueInputs fused = call_.fused();
    const i64 size_m = call_.size_m();
    for (i64 first = 0; first < size_m; first += max_tokens) {
      LinearArguments<kMaxSegments> arguments{call_.x.data<u8>() + first * stride * input_bytes,
                                              stride,
                                              std::min(max_tokens, size_m - first),
                                              skip_tokens(fused, first),
                                              call_.input_norm(),
                                              {}};
      for (std::size_t i = 0; i < call_.weights.size(); ++i) {
        const Tensor& out = outputs[call_.output_of(i)];
        arguments.segment[i] = {
            call_.weights[i].data(), address_of(call_.biases[i]),
            out.data<u16>() + first * out.sizes().back() + problem_.first_column(i)};
        if (LowRank* const term = call_.low_rank(i)) {
          const i64 low_stride = make_matrix(term->low, 8);
          arguments.segment[i].low_rank = {term->low.data<u16>() + first * low_stride, low_stride,
                                           term->up.data(), term->up.sizes().back()};
        }
      }
      const Schedule schedule = kernel.launch.schedule(arguments.size_m);
      std::optional<Tensor> scratch;
      if (schedule.scratch_bytes > 0) {
        scratch =
            Tensor::empty(dims(schedule.scratch_bytes), aoti_torch_dtype_uint8(), call_.x.device());
      }
      launch_linear(gpu().driver(), kernel, stream(), arguments, schedule,
                    scratch ? scratch->data() : nullptr);
    }
  }

  void round(const LoadedKernel& kernel, const Tensor& values) const {
    const i64 size_n = values.sizes().back();
    EpilogueArguments arguments{
        {values.data()}, outputs_.front().data(), call_.size_m(), {}, size_n, size_n};
    arguments.out_scales = outputs_.back().data<float>();
    launch(kernel, values.count(), &arguments);
  }

  const LinearCall& call_;
  std::span<const Tensor> outputs_;
  Problem problem_;
};

}  // namespace

void run_on_gpu(const LinearCall& call, std::span<const Tensor> outputs) {
  GpuLinear(call, outputs).plan_and_run();
}

}  // namespace fpx::ops
