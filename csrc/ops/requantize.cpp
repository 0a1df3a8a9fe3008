#include "csrc/ops/requantize.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "codegen/requantize_emitter.h"
#include "csrc/cpu/requantize.h"
#include "csrc/runtime/launch.h"

namespace fpx::ops {
namespace {

constexpr i64 kWeightsPerThread = i64{1} << 15;

WeightToRequantize operands_of(const Weight& weight, const Tensor& codes, const Tensor& scales) {
  return {weight.data().codes, static_cast<const float*>(weight.data().scales), codes.data<u8>(),
          scales.data<float>(), weight.size_n()};
}

void requantize_on_cpu(const Problem& problem, const WeightToRequantize& weight) {
  parallel_for(ceil_div(weight.size_n, kTileN),
               ceil_div(kWeightsPerThread / kTileN, problem.size_k),
               [&](i64 first, i64 end) { cpu::requantize(problem, weight, first, end); });
}

// For when the kernel has failed its check, of which the user has been warned.
void requantize_through_cpu(const Problem& problem, const Weight& weight, const Tensor& codes,
                            const Tensor& scales) {
  const Weight copy = weight.copied_to_cpu();
  const Tensor cpu_codes = Tensor::empty(codes.sizes(), codes.dtype(), Device::cpu());
  const Tensor cpu_scales = Tensor::empty(scales.sizes(), scales.dtype(), Device::cpu());
  requantize_on_cpu(problem, operands_of(copy, cpu_codes, cpu_scales));
  codes.copy_from(cpu_codes);
  scales.copy_from(cpu_scales);
}

}  // namespace

std::vector<Tensor> requantize(std::span<const Weight> weights, InputType input) {
  const std::size_t count = weights.size();
  if (count == 0 || count > kMaxSegments) {
    throw std::invalid_argument(
        fmt::format("one call requantizes 1 to {} weights, not {}", kMaxSegments, count));
  }
  const Device device = weights.front().device();
  const Problem problem =
      requantizing_problem(*weights.front().on_cpu().format, weights.front().size_k(), input);
  std::vector<Tensor> outputs;
  outputs.reserve(2 * count);
  for (const Weight& weight : weights) {
    if (weight.device() != device)
      throw std::invalid_argument("the weights are on several devices");
    outputs.push_back(Tensor::empty(packed_shape(format_of(input), weight.size_n(), problem.size_k),
                                    aoti_torch_dtype_uint8(), device));
  }
  RequantizeArguments arguments{};
  for (std::size_t i = 0; i < count; ++i) {
    outputs.push_back(Tensor::empty(dims(weights[i].size_n()), aoti_torch_dtype_int32(), device));
    arguments.weights[i] = operands_of(weights[i], outputs[i], outputs.back());
  }

  if (device.is_cpu()) {
    for (std::size_t i = 0; i < count; ++i) requantize_on_cpu(problem, arguments.weights[i]);
    return outputs;
  }
  const TorchCaller caller(device);
  if (const LoadedKernel* const kernel = caller.gpu().requantizer(problem, caller)) {
    launch_requantize(caller.gpu().driver(), *kernel, caller.stream(), arguments,
                      std::ssize(weights));
    return outputs;
  }
  for (std::size_t i = 0; i < count; ++i) {
    requantize_through_cpu(problem, weights[i], outputs[i], outputs[count + i]);
  }
  return outputs;
}

}  // namespace fpx::ops
