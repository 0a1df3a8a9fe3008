#include "csrc/ops/linear.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "csrc/ops/execution.h"

namespace fpx::ops {
namespace {

// Below this many weights times tokens, waking a thread costs more than it saves.
constexpr i64 kWorkPerThread = i64{1} << 16;

Dtype activation_dtype(const Tensor& x) {
  if (const std::optional<Dtype> dtype = x.float_dtype()) return *dtype;
  throw std::invalid_argument("the input must be float16, bfloat16 or float32");
}

void validate(const Tensor& x, const Weight& weight, const std::optional<Tensor>& bias) {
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
  if (bias->dtype() != x.dtype()) {
    throw std::invalid_argument(fmt::format("the input is {}, but the bias has another dtype",
                                            info(activation_dtype(x)).name));
  }
}

// The distance between x's rows, if it can be read in place as a matrix whose rows are dense.
std::optional<i64> row_stride(const Tensor& x) {
  const Sizes sizes = x.sizes();
  const Sizes strides = x.strides();
  if (sizes.back() > 1 && strides.back() != 1) return std::nullopt;
  std::optional<i64> stride;
  i64 rows = 1;
  for (std::size_t i = sizes.size() - 1; i-- > 0;) {
    if (sizes[i] == 1) continue;
    if (!stride) stride = strides[i];
    if (strides[i] != *stride * rows) return std::nullopt;
    rows *= sizes[i];
  }
  return stride.value_or(sizes.back());
}

// Returns the row stride, after copying x unless each of its rows starts on a multiple of
// `alignment` elements.
i64 make_matrix(Tensor& x, Dtype dtype, i64 alignment) {
  const std::optional<i64> stride = row_stride(x);
  if (stride && *stride % alignment == 0 && x.is_aligned(alignment * info(dtype).bytes)) {
    return *stride;
  }
  x.rebind_to_copy(x.dtype());
  return x.sizes().back();
}

Tensor linear_on_cpu(Tensor& x, const Weight& weight, std::optional<Tensor>& bias,
                     Sizes out_sizes) {
  const std::int32_t dtype = x.dtype();
  const std::int32_t working = aoti_torch_dtype_float32();
  if (dtype != working) {
    x.rebind_to_copy(working);
    if (bias) bias->rebind_to_copy(working);
  }
  Tensor out = Tensor::empty(out_sizes, working, x.device());
  const i64 stride = make_matrix(x, Dtype::float32, 1);
  const cpu::Linear linear(weight.on_cpu(),
                           {x.data<const float>(), stride, x.count() / weight.depth(),
                            bias ? bias->data<const float>() : nullptr, out.data<float>()},
                           thread_count());
  const i64 job_work = ceil_div(out.count(), linear.jobs()) * weight.depth();
  parallel_for(linear.jobs(), ceil_div(kWorkPerThread, job_work),
               [&](i64 first, i64 end) { linear.run(first, end); });
  if (dtype != working) out.rebind_to_copy(dtype);
  return out;
}

void dequantize_and_multiply(Tensor& x, const Weight& weight, const std::optional<Tensor>& bias,
                             const Tensor& out) {
  const i64 rows = weight.rows();
  const i64 depth = weight.depth();
  const i64 tokens = x.count() / depth;
  const Dtype dtype = activation_dtype(x);
  const i64 stride = make_matrix(x, dtype, 1);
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

class GpuLinear final : public TorchCaller {
 public:
  GpuLinear(Tensor& x, const Weight& weight, const std::optional<Tensor>& bias, const Tensor& out)
      : TorchCaller(x.device()), x_(x), weight_(weight), bias_(bias), out_(out) {}

  bool allows_timing() const override { return !wants_determinism(); }

  void run(const Plan& plan) const override {
    if (plan.path == Path::vendor_gemm) {
      dequantize_and_multiply(x_, weight_, bias_, out_);
      return;
    }
    if (row_stride(x_) > kMaxFusedExtent) x_.rebind_to_copy(x_.dtype());
    const i64 stride = make_matrix(x_, activation_dtype(x_), weight_.depth() % 8 == 0 ? 8 : 1);
    const i64 tokens = x_.count() / weight_.depth();
    // Keeps the grid inside HIP's limit of 2^32 threads along x.
    constexpr i64 kTokensAtOnce = i64{1} << 20;
    for (i64 first = 0; first < tokens; first += kTokensAtOnce) {
      const Segment segment{weight_.data(), address_of(bias_),
                            out_.data<u16>() + first * weight_.rows()};
      const LinearArguments<1> arguments{x_.data<u16>() + first * stride,
                                         stride,
                                         std::min(kTokensAtOnce, tokens - first),
                                         {segment}};
      launch(*plan.kernel, arguments.tokens, &arguments);
    }
  }

 private:
  Tensor& x_;
  const Weight& weight_;
  const std::optional<Tensor>& bias_;
  const Tensor& out_;
};

Tensor linear_on_gpu(Tensor& x, const Weight& weight, const std::optional<Tensor>& bias,
                     Sizes out_sizes) {
  Tensor out = Tensor::empty(out_sizes, x.dtype(), x.device());
  const Problem problem = weight.problem(activation_dtype(x), bias.has_value());
  const GpuLinear call(x, weight, bias, out);
  call.run(call.gpu().plan(problem, x.count() / weight.depth(), call));
  return out;
}

Tensor empty_sum(const Tensor& x, const std::optional<Tensor>& bias, Sizes out_sizes) {
  Tensor out = Tensor::empty(out_sizes, x.dtype(), x.device());
  if (bias) {
    out.copy_from(*bias);
  } else {
    check(aoti_torch_zero_(out.handle()), "clear a tensor");
  }
  return out;
}

}  // namespace

Tensor linear(Tensor x, const Weight& weight, std::optional<Tensor> bias) {
  const Dtype dtype = activation_dtype(x);
  validate(x, weight, bias);
  Shape out_sizes(x.sizes());
  out_sizes.back() = weight.rows();
  if (x.count() == 0 || weight.rows() == 0) return empty_sum(x, bias, out_sizes);

  if (bias) bias->make_dense(info(dtype).bytes);
  return x.device().is_cpu() ? linear_on_cpu(x, weight, bias, out_sizes)
                             : linear_on_gpu(x, weight, bias, out_sizes);
}

}  // namespace fpx::ops
