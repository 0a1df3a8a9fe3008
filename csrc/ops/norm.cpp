#include "csrc/ops/norm.h"

#include <stdexcept>
#include <utility>

#include "csrc/cpu/norm.h"
#include "csrc/ops/execution.h"
#include "csrc/ops/weight.h"

namespace fpx::ops {

void validate(const NormCall& call, const Tensor& part, i64 size_m, i64 width) {
  if (std::cmp_not_equal(call.operands.size(), call.norm.step_count())) {
    throw std::invalid_argument("each step of the norm needs one operand");
  }
  for (const Tensor& operand : call.operands) {
    require_device(operand, "a norm's operand", part.device());
    const Sizes sizes = operand.sizes();
    if (operand.dtype() != part.dtype() || sizes.size() != 2 || sizes.back() != width ||
        (size_m > 0 && (sizes.front() == 0 || size_m % sizes.front() != 0)) ||
        !std::in_range<u32>(size_m)) {
      throw std::invalid_argument(
          "a norm's operand must have the tokens' dtype and width, and rows that divide M, which "
          "must be under 2^32");
    }
  }
}

void normalize_on_cpu(const NormCall& call, const Tensor& values) {
  constexpr i64 kGrainValues = i64{1} << 12;
  const i64 width = values.sizes().back();
  const i64 size_m = values.count() / width;
  std::vector<Tensor> operands;
  for (const Tensor& operand : call.operands) {
    operands.push_back(Tensor::empty(operand.sizes(), values.dtype(), Device::cpu()));
    operands.back().copy_from(operand);
  }
  auto* const all = values.data<float>();
  parallel_for(size_m, ceil_div(kGrainValues, width), [&](i64 begin, i64 end) {
    for (i64 token = begin; token < end; ++token) {
      const std::span row(all + token * width, width);
      cpu::normalize(call.norm.kind, call.epsilon, row);
      for (std::size_t i = 0; i < operands.size(); ++i) {
        const i64 run = token / (size_m / operands[i].sizes().front());
        cpu::apply_step(call.norm.steps[i], operands[i].data<float>() + run * width, row);
      }
    }
  });
}

}  // namespace fpx::ops
