#include "csrc/ops/vendor_linear.h"

#include <algorithm>
#include <array>
#include <limits>

#include "csrc/ops/matrix.h"
#include "csrc/runtime/launch.h"

namespace fpx::ops {
namespace {

// What the 8-bit GEMMs want of an address.
constexpr i64 kGemmAlignment = 16;

// Part of a matrix whose rows are `stride` apart.
Tensor submatrix(const Tensor& matrix, i64 rows, i64 columns, i64 stride, i64 offset) {
  return matrix.view(dims(rows, columns), dims(stride, 1), offset);
}

class VendorLinear {
 public:
  VendorLinear(const LoadedPlan& plan, const LinearCall& call, const Problem& problem,
               std::span<const Tensor> outputs, const TorchCaller& caller)
      : plan_(plan),
        call_(call),
        problem_(problem),
        outputs_(outputs),
        caller_(caller),
        size_m_(call.size_m()),
        x_(prepare_x()),
        dense_(allocate(plan.dense_rows * problem.size_k, x_.dtype())) {
    const std::int32_t dtype = torch_dtype(call.dtype);
    const bool is_unscaled = plan.gemm == VendorGemm::unscaled;
    if (is_unscaled || std::ranges::any_of(problem.segments, &SegmentShape::has_bias)) {
      biases_ = allocate(plan.dense_rows, dtype);
    }
    if (plan.gemm != VendorGemm::wide) {
      scales_ = allocate(plan.dense_rows + 1, aoti_torch_dtype_float32());
      call.x_scales->make_dense(kGemmAlignment);
    }
    if (plan.product_columns > 0) {
      const bool is_int32 = is_unscaled && call.input == InputType::int8;
      product_ =
          allocate(size_m_ * plan.product_columns, is_int32 ? aoti_torch_dtype_int32() : dtype);
    }
  }

  bool run() const {
    return std::ranges::all_of(plan_.launches, [&](const Launch& launch) { return run(launch); });
  }

 private:
  bool run(const Launch& launch) const {
    if (launch.kind == Kind::vendor_gemm) return multiply(launch);
    const LoadedKernel* const kernel = plan_.kernels[launch.kernel];
    if (launch.kind == Kind::dequantize) {
      kernel != nullptr ? dequantize(launch, *kernel) : dequantize_slowly(launch);
    } else {
      kernel != nullptr ? finish(launch, *kernel) : finish_slowly(launch);
    }
    return true;
  }

  Tensor allocate(i64 count, std::int32_t dtype) const {
    return Tensor::empty(dims(count), dtype, call_.x.device());
  }

  // [M, K]
  Tensor prepare_x() const {
    const i64 size_k = problem_.size_k;
    if (call_.input != InputType::same && plan_.gemm == VendorGemm::wide) {
      Tensor widened = call_.widened_x();
      widened.rebind_to_copy(torch_dtype(call_.dtype));
      return submatrix(widened, size_m_, size_k, size_k, 0);
    }
    const i64 stride = make_matrix(call_.x, plan_.gemm == VendorGemm::wide ? 1 : kGemmAlignment);
    return submatrix(call_.x, size_m_, size_k, stride, 0);
  }

  // The columns of its output that a GEMM or an epilogue is for.
  Tensor output(const Launch& launch) const {
    const WeightRows& first = launch.rows.front();
    const Tensor& whole = outputs_[call_.output_of(first.segment)];
    return submatrix(whole, size_m_, launch.size_n() / info(call_.epilogue).operands,
                     whole.sizes().back(), problem_.first_column(first.segment) + first.first_row);
  }

  const Tensor* out_scales() const {
    return call_.output == InputType::same ? nullptr : &outputs_.back();
  }

  // What its GEMM writes.
  Tensor product(const Launch& launch) const {
    if (!product_) return output(launch);
    return submatrix(*product_, size_m_, launch.size_n(), launch.size_n(), 0);
  }

  std::array<Tensor, 2> operands(const Launch& launch) const {
    const Tensor both = product(launch);
    const i64 size_n = launch.size_n() / info(call_.epilogue).operands;
    const auto at = [&](i64 offset) {
      return submatrix(both, size_m_, size_n, both.strides().front(), offset);
    };
    return {at(0), at(launch.size_n() - size_n)};
  }

  void dequantize(const Launch& launch, const LoadedKernel& kernel) const {
    float* const scales = scales_ ? scales_->data<float>() : nullptr;
    DequantizeArguments<kMaxSegments> arguments{dense_.data(),
                                                biases_ ? biases_->data() : nullptr,
                                                scales,
                                                scales_ ? scales + plan_.dense_rows : nullptr,
                                                {}};
    std::ranges::transform(launch.rows, arguments.rows, [&](const WeightRows& rows) {
      return RowsToDequantize{call_.weights[rows.segment].data(),
                              address_of(call_.biases[rows.segment]), rows.first_row, rows.size_n,
                              rows.place};
    });
    launch_dequantize(caller_.gpu().driver(), kernel, caller_.stream(), arguments,
                      std::ssize(launch.rows));
  }

  void dequantize_slowly(const Launch& launch) const {
    if (biases_) check(aoti_torch_zero_(biases_->handle()), "clear a tensor");
    for (const WeightRows& rows : launch.rows) {
      const auto copy = [&](const Tensor& to, const Tensor& from, i64 width) {
        submatrix(to, rows.size_n, width, width, rows.place * width)
            .copy_from(submatrix(from, rows.size_n, width, width, rows.first_row * width));
      };
      copy(dense_, call_.weights[rows.segment].dequantize_slowly(call_.dtype), problem_.size_k);
      if (const auto& bias = call_.biases[rows.segment]; bias && biases_) copy(*biases_, *bias, 1);
    }
  }

  bool multiply(const Launch& launch) const {
    const i64 place = launch.rows.front().place;
    const i64 size_n = launch.size_n();
    const i64 size_k = problem_.size_k;
    const Tensor weights = dense_.view(dims(size_k, size_n), dims(1, size_k), place * size_k);
    const auto has_bias = [&](const WeightRows& rows) {
      return problem_.segments[rows.segment].has_bias;
    };
    std::optional<Tensor> bias;
    if (biases_ && std::ranges::any_of(launch.rows, has_bias)) {
      bias = biases_->view(dims(size_n), dims(1), place);
    }

    // Vendor GEMMs have had 32-bit offsets. Parts of nearly equal size leave none too small for the
    // int8 GEMM, and a multiple of 8 keeps each aligned.
    const Tensor out = product(launch);
    const i64 out_stride = out.strides().front();
    const i64 x_stride = x_.strides().front();
    const i64 limit = std::numeric_limits<std::int32_t>::max() / std::max(out_stride, x_stride);
    const i64 parts = ceil_div(size_m_, std::max<i64>(limit / 8 * 8, 1));
    const bool terms_come_first = starts_with_terms(launch);
    const auto multiply_part = [&](const Tensor& to, const Tensor& from, i64 first) {
      if (terms_come_first) {
        add_low_rank(launch, to, first, true);
        gpu_matmul(to, from, weights, &to);
        return true;
      }
      if (!multiply_tokens(to, from, weights, bias, place, first)) return false;
      add_low_rank(launch, to, first, false);
      return true;
    };
    if (parts == 1) return multiply_part(out, x_, 0);
    const i64 part = limit < 8 ? 1 : ceil_div(size_m_, 8 * parts) * 8;
    for (i64 first = 0; first < size_m_; first += part) {
      const i64 count = std::min(part, size_m_ - first);
      if (!multiply_part(submatrix(out, count, size_n, out_stride, first * out_stride),
                         submatrix(x_, count, size_k, x_stride, first * x_stride), first)) {
        return false;
      }
    }
    return true;
  }

  // A term's own GEMM is bound by memory, so reading the output doubles its time, while the main
  // GEMM hides that read. This pays for a wide output. The 8-bit GEMMs cannot add to theirs.
  bool starts_with_terms(const Launch& launch) const {
    const auto has_term = [&](const WeightRows& rows) {
      return call_.low_rank(rows.segment) != nullptr;
    };
    return !scales_ && launch.size_n() > problem_.size_k &&
           std::ranges::all_of(launch.rows, has_term);
  }

  // `out` has some tokens of the GEMM's result. If it is not yet written, the terms go on the bias.
  void add_low_rank(const Launch& launch, const Tensor& out, i64 first_token,
                    bool is_unwritten) const {
    const i64 count = out.sizes().front();
    for (const WeightRows& rows : launch.rows) {
      LowRank* const term = call_.low_rank(rows.segment);
      if (term == nullptr) continue;
      const i64 rank = term->up.sizes().back();
      const i64 low_stride = make_matrix(term->low, 1);
      const Tensor part = submatrix(out, count, rows.size_n, out.strides().front(),
                                    rows.place - launch.rows.front().place);
      std::optional<Tensor> bias;
      if (is_unwritten && biases_ && problem_.segments[rows.segment].has_bias) {
        bias = biases_->view(dims(rows.size_n), dims(1), rows.place);
      }
      const Tensor* const addend = bias ? &*bias : nullptr;
      gpu_matmul(part, submatrix(term->low, count, rank, low_stride, first_token * low_stride),
                 term->up.view(dims(rank, rows.size_n), dims(1, rank), rows.first_row * rank),
                 is_unwritten ? addend : &part);
    }
  }

  bool multiply_tokens(const Tensor& out, const Tensor& x, const Tensor& weights,
                       const std::optional<Tensor>& bias, i64 place, i64 first_token) const {
    if (!scales_) {
      gpu_matmul(out, x, weights, bias ? &*bias : nullptr);
      return true;
    }
    if (call_.input == InputType::int8) return gpu_int8_matmul(out, x, weights);
    if (plan_.gemm == VendorGemm::unscaled) {
      const Tensor scale = scales_->view({}, {}, plan_.dense_rows);
      return gpu_fp8_matmul(out, x, weights, scale, scale, nullptr);
    }
    const i64 size_n = out.sizes().back();
    return gpu_fp8_matmul(out, x, weights,
                          submatrix(*call_.x_scales, out.sizes().front(), 1, 1, first_token),
                          submatrix(*scales_, 1, size_n, size_n, place), bias ? &*bias : nullptr);
  }

  void finish(const Launch& launch, const LoadedKernel& kernel) const {
    const WeightRows& rows = launch.rows.front();
    const i64 value_bytes = info(call_.dtype).bytes;
    const auto [first, last] = operands(launch);
    const Tensor out = output(launch);
    EpilogueArguments arguments{
        {first.data(), last.data()}, out.data(),           size_m_, call_.fused(),
        first.strides().front(),     out.strides().front()};
    for (const void** values : {&arguments.fused.gate, &arguments.fused.residual}) {
      if (*values) *values = static_cast<const u8*>(*values) + rows.first_row * value_bytes;
    }
    if (scales_ && biases_) {
      arguments.scales = scales_->data<float>() + rows.place;
      arguments.biases = biases_->data<u8>() + rows.place * value_bytes;
    }
    if (const Tensor* const scales = out_scales()) arguments.out_scales = scales->data<float>();
    caller_.launch(kernel, out.count(), &arguments);
  }

  void finish_slowly(const Launch& launch) const {
    const Tensor out = output(launch);
    std::array<std::optional<Tensor>, 2> parts;
    const auto columns_of = [&](const Tensor* whole, std::optional<Tensor>& part) -> Tensor* {
      if (whole == nullptr) return nullptr;
      Shape shape(whole->sizes());
      shape.back() = out.sizes().back();
      const i64 offset = launch.rows.front().first_row * whole->strides().back();
      return &part.emplace(whole->view(shape, whole->strides(), offset));
    };
    LinearCall part = call_;
    part.gate = columns_of(call_.gate, parts[0]);
    part.residual = columns_of(call_.residual, parts[1]);
    const std::array both = operands(launch);
    finish_on_cpu(part, std::span(both).first(call_.operands()), out, out_scales());
  }

  const LoadedPlan& plan_;
  const LinearCall& call_;
  const Problem& problem_;
  std::span<const Tensor> outputs_;
  const TorchCaller& caller_;
  i64 size_m_;
  Tensor x_;
  // The scratch memory. The scales are the rows', and then gemm_scale().
  Tensor dense_;
  std::optional<Tensor> biases_;
  std::optional<Tensor> scales_;
  std::optional<Tensor> product_;
};

}  // namespace

bool run_vendor_plan(const LoadedPlan& plan, const LinearCall& call, const Problem& problem,
                     std::span<const Tensor> outputs, const TorchCaller& caller) {
  return VendorLinear(plan, call, problem, outputs, caller).run();
}

}  // namespace fpx::ops
