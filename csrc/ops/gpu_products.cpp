#include <algorithm>
#include <limits>
#include <vector>

#include "csrc/ops/execution.h"
#include "csrc/ops/products.h"
#include "csrc/ops/rows.h"

namespace fpx::ops {
namespace {

void dequantize_and_multiply(Tensor& x, Dtype dtype, const Weight& weight,
                             const std::optional<Tensor>& bias, const Tensor& out) {
  const i64 rows = weight.rows();
  const i64 depth = weight.depth();
  const i64 tokens = x.count() / depth;
  const i64 stride = make_matrix(x, 1);
  const Tensor transposed = weight.dequantize(dtype).view(dims(depth, rows), dims(1, depth));

  // Vendor GEMMs have had 32-bit offsets. A multiple of 8 keeps each part aligned.
  const i64 limit = std::numeric_limits<std::int32_t>::max() / std::max(rows, stride);
  const i64 part = std::max<i64>(limit / 8 * 8, 1);
  for (i64 first = 0; first < tokens; first += part) {
    const i64 count = std::min(part, tokens - first);
    gpu_matmul(out.view(dims(count, rows), dims(rows, 1), first * rows),
               x.view(dims(count, depth), dims(stride, 1), first * stride), transposed,
               bias ? &*bias : nullptr);
  }
}

// For a launch that starts at this token.
Extras skip_tokens(Extras extras, i64 tokens) {
  if (extras.x_scales) extras.x_scales += tokens;
  if (extras.residual) extras.residual = extras.residuals<u16>(tokens);
  extras.earlier_tokens = tokens;
  return extras;
}

class GpuProducts final : public TorchCaller {
 public:
  GpuProducts(const Products& products, std::span<const Tensor> outputs)
      : TorchCaller(products.x.device()),
        products_(products),
        outputs_(outputs),
        problem_(products.problem()) {}

  void plan_and_run() const { run(gpu().plan(problem_, products_.tokens(), *this)); }

  bool allows_timing() const override { return !wants_determinism(); }
  bool wants_tuning() const override { return products_.autotunes; }

  void run(const Plan& plan) const override {
    if (plan.path == Path::vendor_gemm) {
      run_vendor_gemms();
    } else {
      run_fused(*plan.kernel);
    }
  }

 private:
  void run_fused(const LoadedKernel& kernel) const {
    // Keeps the grid inside HIP's limit of 2^32 threads along x.
    constexpr i64 kTokensAtOnce = i64{1} << 20;
    const int input_bytes = problem_.input_bytes();
    const i64 stride = make_matrix(products_.x, problem_.depth % 8 == 0 ? 16 / input_bytes : 1);
    const Extras extras = products_.extras();
    const i64 tokens = products_.tokens();
    for (i64 first = 0; first < tokens; first += kTokensAtOnce) {
      LinearArguments<kMaxSegments> arguments{products_.x.data<u8>() + first * stride * input_bytes,
                                              stride,
                                              std::min(kTokensAtOnce, tokens - first),
                                              skip_tokens(extras, first),
                                              {}};
      for (std::size_t i = 0; i < products_.weights.size(); ++i) {
        const Weight& weight = products_.weights[i];
        arguments.segment[i] = {
            weight.data(), address_of(products_.biases[i]),
            outputs_[i / products_.operands()].data<u16>() + first * weight.rows()};
      }
      launch(kernel, arguments.tokens, &arguments);
    }
  }

  void run_vendor_gemms() const {
    std::optional<Tensor> widened;
    if (products_.input != InputType::same) {
      widened.emplace(products_.widened_x()).rebind_to_copy(torch_dtype(products_.dtype));
    }
    Tensor& x = widened ? *widened : products_.x;
    std::size_t weight = 0;
    for (const Tensor& out : outputs_) {
      std::vector<Tensor> operands;
      for (std::size_t i = 0; i < products_.operands(); ++i, ++weight) {
        operands.push_back(i == 0 ? out.alias()
                                  : Tensor::empty(out.sizes(), out.dtype(), out.device()));
        dequantize_and_multiply(x, products_.dtype, products_.weights[weight],
                                products_.biases[weight], operands.back());
      }
      if (!problem_.is_plain()) finish(problem_.epilogue_of(weight - 1), operands, out);
    }
  }

  void finish(const Problem& problem, std::span<const Tensor> operands, const Tensor& out) const {
    const LoadedKernel* const kernel = gpu().epilogue(problem, *this);
    if (kernel == nullptr) {
      finish_on_cpu(products_, operands, out);
      return;
    }
    const EpilogueArguments arguments{{operands.front().data(), operands.back().data()},
                                      out.data(),
                                      products_.tokens(),
                                      products_.extras()};
    launch(*kernel, out.count(), &arguments);
  }

  const Products& products_;
  std::span<const Tensor> outputs_;
  Problem problem_;
};

}  // namespace

void run_on_gpu(const Products& products, std::span<const Tensor> outputs) {
  GpuProducts(products, outputs).plan_and_run();
}

}  // namespace fpx::ops
