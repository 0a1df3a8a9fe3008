#include "csrc/ops/round_tokens.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "codegen/device/common/rotation.h"
#include "codegen/device/common/rounding.h"
#include "codegen/plain_emitter.h"
#include "csrc/ops/execution.h"
#include "csrc/ops/matrix.h"
#include "csrc/ops/weight.h"

namespace fpx::ops {
namespace {

constexpr i64 kValuesPerThread = i64{1} << 12;

Sizes leading(const Tensor& tensor) { return tensor.sizes().first(tensor.sizes().size() - 1); }

Problem problem_of(const std::vector<Tensor>& parts, InputType type, const Norm& norm) {
  const std::optional<Dtype> dtype = parts.empty() ? std::nullopt : parts.front().float_dtype();
  if (!dtype) throw std::invalid_argument("tokens must be float16, bfloat16 or float32");
  std::vector<i64> widths;
  for (const Tensor& part : parts) {
    require_device(part, "a token's part", parts.front().device());
    if (part.sizes().empty() || part.float_dtype() != dtype ||
        !std::ranges::equal(leading(part), leading(parts.front()))) {
      throw std::invalid_argument("a token's parts may differ only in their last dimension");
    }
    widths.push_back(part.sizes().back());
  }
  return rounding_problem(*dtype, widths, type, norm);
}

// False if the kernel failed its check, of which the user has been warned. The CPU then serves.
bool round_on_gpu(const Problem& problem, std::vector<Tensor>& parts, NormCall& norm,
                  const std::vector<Tensor>& outputs) {
  const Tensor& codes = outputs[0];
  const Tensor& scales = outputs[1];
  const i64 alignment = 16 / info(problem.dtype).bytes;
  const TorchCaller caller(codes.device());
  const LoadedKernel* const kernel = caller.gpu().rounder(problem, caller);
  if (kernel == nullptr) return false;
  RoundTokensArguments arguments{codes.data<u8>(), scales.data<float>(), scales.count(), {}};
  std::ranges::transform(parts, arguments.parts, [&](Tensor& part) {
    const i64 stride = make_matrix(part, alignment);
    return TokenPart{part.data(), stride};
  });
  arguments.epsilon_bits = as_bits(norm.epsilon);
  if (problem.norm.keeps_values) arguments.values = outputs.back().data();
  std::ranges::transform(norm.operands, arguments.operands, [&](Tensor& operand) {
    const i64 stride = make_matrix(operand, alignment);
    return NormOperand{operand.data(), stride, scales.count() / operand.sizes().front()};
  });
  caller.launch(*kernel, codes.count(), &arguments);
  return true;
}

}  // namespace

void round_on_cpu(const Tensor& values, InputType type, const Tensor& out,
                  const Tensor& out_scales) {
  const Element element = info(type).element;
  const Tensor codes = Tensor::empty(out.sizes(), out.dtype(), Device::cpu());
  const Tensor scales = Tensor::empty(out_scales.sizes(), out_scales.dtype(), Device::cpu());
  const i64 size_n = out.sizes().back();
  auto* const from = values.data<float>();
  u8* const to = codes.data<u8>();
  auto* const to_scales = scales.data<float>();
  parallel_for(scales.count(), ceil_div(kValuesPerThread, size_n), [&](i64 begin, i64 end) {
    for (i64 token = begin; token < end; ++token) {
      const i64 first = token * size_n;
      if (is_rotated(element)) rotate_steps(from + first, size_n);
      u32 peak = 0;
      for (i64 i = first; i < first + size_n; ++i) peak = larger(peak, magnitude_bits(from[i]));
      const float scale = to_scales[token] = token_scale(element, peak);
      for (i64 i = first; i < first + size_n; ++i) {
        to[place_of_byte(i)] = static_cast<u8>(encode_value(element, from[i] / scale));
      }
    }
  });
  out.copy_from(codes);
  out_scales.copy_from(scales);
}

std::vector<Tensor> round_tokens(std::vector<Tensor> parts, InputType type, NormCall norm) {
  const Problem problem = problem_of(parts, type, norm.norm);
  const Device device = parts.front().device();
  Shape shape(parts.front().sizes());
  shape.back() = problem.output_width(0);
  std::vector<Tensor> outputs;
  outputs.push_back(Tensor::empty(shape, torch_dtype(type), device));
  outputs.push_back(Tensor::empty(leading(parts.front()), aoti_torch_dtype_float32(), device));
  if (norm.norm.keeps_values)
    outputs.push_back(Tensor::empty(shape, parts.front().dtype(), device));
  const Tensor& codes = outputs[0];
  const Tensor& scales = outputs[1];
  validate(norm, parts.front(), scales.count(), shape.back());
  if (codes.count() == 0 || (!device.is_cpu() && round_on_gpu(problem, parts, norm, outputs))) {
    return outputs;
  }
  const Tensor values = Tensor::empty(shape, aoti_torch_dtype_float32(), Device::cpu());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    values.view(parts[i].sizes(), values.strides(), problem.first_column(i)).copy_from(parts[i]);
  }
  if (norm.norm) normalize_on_cpu(norm, values);
  if (norm.norm.keeps_values) outputs.back().copy_from(values);
  round_on_cpu(values, type, codes, scales);
  return outputs;
}

}  // namespace fpx::ops
