#include <algorithm>
#include <array>
#include <limits>

#include "csrc/ops/execution.h"
#include "csrc/ops/linear_call.h"
#include "csrc/ops/matrix.h"
#include "csrc/runtime/launch.h"

namespace fpx::ops {
namespace {

// out = x * weight^T + bias, where `weight` starts with the dense [N, K] matrix.
void vendor_gemm(Tensor& x, const Tensor& weight, i64 size_n, const std::optional<Tensor>& bias,
                 const Tensor& out) {
  const i64 size_k = x.sizes().back();
  const i64 size_m = x.count() / size_k;
  const i64 stride = make_matrix(x, 1);
  const Tensor transposed = weight.view(dims(size_k, size_n), dims(1, size_k));

  // Vendor GEMMs have had 32-bit offsets. A multiple of 8 keeps each part aligned.
  const i64 limit = std::numeric_limits<std::int32_t>::max() / std::max(size_n, stride);
  const i64 part = std::max<i64>(limit / 8 * 8, 1);
  for (i64 first = 0; first < size_m; first += part) {
    const i64 count = std::min(part, size_m - first);
    gpu_matmul(out.view(dims(count, size_n), dims(size_n, 1), first * size_n),
               x.view(dims(count, size_k), dims(stride, 1), first * stride), transposed,
               bias ? &*bias : nullptr);
  }
}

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

  void run(const LoadedPlan& plan) const override {
    std::optional<Tensor> widened_x;
    if (plan.path == Kind::vendor_gemm && call_.input != InputType::same) {
      widened_x.emplace(call_.widened_x()).rebind_to_copy(torch_dtype(call_.dtype));
    }
    std::optional<Tensor> scratch;
    if (const i64 bytes = plan.scratch_bytes + call_.size_m() * plan.scratch_token_bytes;
        bytes > 0) {
      scratch = Tensor::empty(dims(bytes / info(call_.dtype).bytes), torch_dtype(call_.dtype),
                              call_.x.device());
    }
    for (const Launch& launch : plan.launches) {
      if (plan.path == Kind::vendor_gemm) {
        // NOLINTNEXTLINE(bugprone-unchecked-optional-access): this path always has scratch memory
        run_unfused(plan, launch, widened_x ? *widened_x : call_.x, *scratch);
      } else {
        run_fused(*plan.kernels[launch.kernel], scratch ? scratch->data() : nullptr);
      }
    }
  }

  std::span<const u8> activations() const override {
    const i64 items = (call_.size_m() - 1) * make_matrix(call_.x, 1) + call_.size_k();
    return {call_.x.data<u8>(), static_cast<std::size_t>(items * problem_.input_bytes())};
  }

 private:
  void run_fused(const LoadedKernel& kernel, void* scratch) const {
    // Keeps the grid inside HIP's limit of 2^32 threads along x.
    constexpr i64 kTokensAtOnce = i64{1} << 20;
    const int input_bytes = problem_.input_bytes();
    const i64 stride = make_matrix(call_.x, problem_.size_k % 8 == 0 ? 16 / input_bytes : 1);
    const EpilogueInputs fused = call_.fused();
    const i64 size_m = call_.size_m();
    for (i64 first = 0; first < size_m; first += kTokensAtOnce) {
      LinearArguments<kMaxSegments> arguments{call_.x.data<u8>() + first * stride * input_bytes,
                                              stride,
                                              std::min(kTokensAtOnce, size_m - first),
                                              skip_tokens(fused, first),
                                              {}};
      for (std::size_t i = 0; i < call_.weights.size(); ++i) {
        const Weight& weight = call_.weights[i];
        arguments.segment[i] = {
            weight.data(), address_of(call_.biases[i]),
            outputs_[i / call_.operands()].data<u16>() + first * weight.size_n()};
      }
      launch_linear(gpu().driver(), kernel, stream(), arguments, scratch);
    }
  }

  void run_unfused(const LoadedPlan& plan, const Launch& launch, Tensor& x,
                   const Tensor& scratch) const {
    const Weight& weight = call_.weights[launch.segment];
    const LoadedKernel* const kernel = plan.kernels[launch.kernel];
    const Tensor& out = outputs_[launch.segment / call_.operands()];
    const bool is_second_operand = launch.segment % call_.operands() == 1;
    const Tensor product =
        is_second_operand
            ? scratch.view(out.sizes(), out.strides(), plan.scratch_bytes / info(call_.dtype).bytes)
            : out.alias();
    if (launch.kind == Kind::dequantize) {
      const auto shape = dims(weight.size_n(), weight.size_k());
      weight.dequantize(scratch.view(shape, dims(weight.size_k(), 1)), kernel, *this);
    } else if (launch.kind == Kind::vendor_gemm) {
      vendor_gemm(x, scratch, weight.size_n(), call_.biases[launch.segment], product);
    } else if (kernel != nullptr) {
      const EpilogueArguments arguments{
          {out.data(), product.data()}, out.data(), call_.size_m(), call_.fused()};
      TorchCaller::launch(*kernel, out.count(), &arguments);
    } else {
      const std::array operands{out.alias(), product.alias()};
      finish_on_cpu(call_, std::span(operands).first(call_.operands()), out);
    }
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
