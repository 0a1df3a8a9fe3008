#include "csrc/ops/embedding.h"

#include <fmt/format.h>

#include <bit>
#include <stdexcept>
#include <vector>

#include "csrc/cpu/gather.h"

namespace fpx::ops {
namespace {

void gather_on_cpu(const Tensor& indices, const Weight& weight, const Tensor& out) {
  const std::span rows(indices.data<const i64>(), indices.count());
  for (const i64 row : rows) {
    if (row < 0 || row >= weight.size_n()) {
      throw std::out_of_range(fmt::format("index {} is out of range for an embedding of {} rows",
                                          row, weight.size_n()));
    }
  }
  auto* const to = out.data<float>();
  parallel_for(indices.count(), kTileN, [&](i64 first, i64 end) {
    for (i64 token = first; token < end; ++token) {
      cpu::dequantize_row(weight.on_cpu(), rows[token], to + token * weight.size_k());
    }
  });
}

// For when the kernel has failed its check, of which the user has been warned.
Tensor gather_with_aten(const Tensor& indices, Tensor dense) {
  std::array stack{
      std::bit_cast<StableIValue>(dense.release()), StableIValue{0},
      std::bit_cast<StableIValue>(indices.view(dims(indices.count()), dims(1)).release())};
  check(torch_call_dispatcher("aten::index_select", "", stack.data(), kTorch210), "select rows");
  return Tensor(std::bit_cast<AtenTensorHandle>(stack[0]));
}

}  // namespace

Tensor embedding(Tensor indices, const Weight& weight, Dtype dtype) {
  require_device(indices, "the input", weight.device());
  if (weight.on_cpu().storage.is_foreign()) {
    throw std::invalid_argument("an embedding needs our own layout");
  }
  if (indices.dtype() == aoti_torch_dtype_int32()) indices.rebind_to_copy(aoti_torch_dtype_int64());
  if (indices.dtype() != aoti_torch_dtype_int64()) {
    throw std::invalid_argument("the indices of an embedding must be int64 or int32");
  }
  indices.make_dense(alignof(i64));
  std::vector sizes(indices.sizes().begin(), indices.sizes().end());
  sizes.push_back(weight.size_k());

  if (weight.device().is_cpu()) {
    Tensor out = Tensor::empty(sizes, aoti_torch_dtype_float32(), weight.device());
    gather_on_cpu(indices, weight, out);
    if (dtype != Dtype::float32) out.rebind_to_copy(torch_dtype(dtype));
    return out;
  }
  Tensor out = Tensor::empty(sizes, torch_dtype(dtype), weight.device());
  if (out.count() == 0) return out;
  const TorchCaller caller(weight.device());
  if (const auto* kernel = caller.gpu().gatherer(weight.problem(dtype, false), caller)) {
    const GatherArguments arguments{
        weight.data().codes, static_cast<const float*>(weight.data().scales),
        weight.size_n(),     indices.data<const i64>(),
        indices.count(),     out.data()};
    caller.launch(*kernel, indices.count(), &arguments);
    return out;
  }
  return gather_with_aten(indices, weight.dequantize(dtype)).view(sizes, out.strides());
}

}  // namespace fpx::ops
