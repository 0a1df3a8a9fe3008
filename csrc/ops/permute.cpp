#include "csrc/ops/permute.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>

#include "codegen/plain_emitter.h"
#include "csrc/cpu/conversions.h"
#include "csrc/ops/matrix.h"
#include "csrc/ops/weight.h"

namespace fpx::ops {

Tensor permute_columns(Tensor x, const Tensor& order, Direction direction) {
  const std::optional<Dtype> dtype = x.float_dtype();
  if (!dtype) throw std::invalid_argument("the input must be float16, bfloat16 or float32");
  require_device(x, "the input", order.device());
  const Sizes tiles = order.sizes();
  if (x.sizes().empty() || order.dtype() != aoti_torch_dtype_uint8() || tiles.size() != 2 ||
      tiles[0] != ceil_div(x.sizes().back(), kTileK) || tiles[1] < i64{4} * kTileK) {
    throw std::invalid_argument(fmt::format(
        "an input of shape {} does not go with a permutation of shape {}", x.sizes(), tiles));
  }
  Tensor out = Tensor::empty(x.sizes(), x.dtype(), x.device());
  if (out.count() == 0) return out;
  Tensor dense = order.alias();
  dense.make_dense(16);
  const i64 size_k = x.sizes().back();
  const i64 stride = make_matrix(x, 1);
  const PermuteArguments arguments{x.data(),
                                   stride,
                                   out.data(),
                                   dense.data<const u32>(),
                                   x.count() / size_k,
                                   size_k,
                                   direction == Direction::from_stored_order ? 1 : 0};
  if (x.device().is_cpu()) {
    parallel_for(arguments.size_m, kPermutedRows,
                 [&](i64 first, i64 end) { cpu::permute(*dtype, arguments, first, end); });
    return out;
  }
  const TorchCaller caller(x.device());
  if (const auto* kernel = caller.gpu().converter(Kind::permute, any_format(), *dtype, caller)) {
    caller.launch(*kernel, arguments.items(), &arguments);
  } else {  // It failed its check, of which the user has been warned.
    out.copy_from(
        permute_columns(x.copied_to(Device::cpu()), dense.copied_to(Device::cpu()), direction));
  }
  return out;
}

}  // namespace fpx::ops
