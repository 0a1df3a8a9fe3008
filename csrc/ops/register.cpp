// Gives torch the kernels of the ops, whose schemas are in torch_fpx_backend/_ops.py.
//
// A kernel owns what its stack holds. Each takes it all over before anything can throw, or an
// error would leak the caller's tensors.
#include <array>
#include <bit>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "csrc/ops/conversions.h"
#include "csrc/ops/embedding.h"
#include "csrc/ops/experts.h"
#include "csrc/ops/linear.h"
#include "csrc/ops/permute.h"
#include "csrc/ops/requantize.h"
#include "csrc/ops/round_tokens.h"

namespace fpx::ops {
namespace {

Tensor take_tensor(StableIValue value) { return Tensor(std::bit_cast<AtenTensorHandle>(value)); }

std::optional<Tensor> take_optional_tensor(StableIValue value) {
  const std::unique_ptr<StableIValue> boxed(std::bit_cast<StableIValue*>(value));
  if (!boxed) return std::nullopt;
  return take_tensor(*boxed);
}

using List = std::unique_ptr<StableListOpaque, decltype(&torch_delete_list)>;

std::vector<Tensor> take_tensors(StableIValue value) {
  const List list(std::bit_cast<StableListHandle>(value), torch_delete_list);
  std::size_t size = 0;
  check(torch_list_size(list.get(), &size), "read a list");
  std::vector<Tensor> tensors;
  tensors.reserve(size);
  for (std::size_t i = 0; i < size; ++i) {
    StableIValue item = 0;
    check(torch_list_get_item(list.get(), i, &item), "read a list");
    tensors.push_back(take_tensor(item));
  }
  return tensors;
}

class String {
 public:
  explicit String(StableIValue value)
      : handle_(std::bit_cast<StringHandle>(value), torch_delete_string) {}

  operator std::string_view() const {
    const char* text = nullptr;
    std::size_t size = 0;
    check(torch_string_c_str(handle_.get(), &text) | torch_string_length(handle_.get(), &size),
          "read a string");
    return {text, size};
  }

 private:
  std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> handle_;
};

// Tensor codes, Tensor? scales, str format, int in_features, one argument that is not the weight's,
// Tensor? block_scales, Tensor? zeros
Weight take_weight(const StableIValue* values) {
  Tensor codes = take_tensor(values[0]);
  std::optional<Tensor> scales = take_optional_tensor(values[1]);
  const String format(values[2]);
  std::optional<Tensor> block_scales = take_optional_tensor(values[5]);
  std::optional<Tensor> zeros = take_optional_tensor(values[6]);
  return {WeightSpec(format), static_cast<i64>(values[3]), std::move(codes),
          std::move(scales),  std::move(block_scales),     std::move(zeros)};
}

StableIValue give(Tensor tensor) { return std::bit_cast<StableIValue>(tensor.release()); }

StableIValue give(std::vector<Tensor> tensors) {
  StableListHandle list = nullptr;
  check(torch_new_list_reserve_size(tensors.size(), &list), "make a list");
  for (Tensor& tensor : tensors) {
    check(torch_list_push_back(list, give(std::move(tensor))), "make a list");
  }
  return std::bit_cast<StableIValue>(list);
}

float to_epsilon(StableIValue value) { return static_cast<float>(std::bit_cast<double>(value)); }

Tensor in_true_order(Tensor rows, const Weight& weight) {
  const std::optional<Tensor>& order = weight.order();
  if (!order) return rows;
  return permute_columns(std::move(rows), *order, Direction::from_stored_order);
}

void boxed_fused_linear(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Tensor x = take_tensor(stack[0]);
  std::vector<Tensor> codes = take_tensors(stack[1]);
  std::vector<Tensor> scales = take_tensors(stack[2]);
  std::vector<Tensor> given_biases = take_tensors(stack[3]);
  const std::uint64_t bias_mask = stack[4];
  std::vector<Tensor> lows = take_tensors(stack[5]);
  std::vector<Tensor> ups = take_tensors(stack[6]);
  const std::uint64_t low_rank_mask = stack[7];
  const String norm_words(stack[8]);
  std::vector<Tensor> norm_operands = take_tensors(stack[10]);
  const String format(stack[11]);
  const String epilogue(stack[15]);
  const String rounding(stack[17]);
  std::optional<Tensor> gate = take_optional_tensor(stack[18]);
  std::optional<Tensor> residual = take_optional_tensor(stack[19]);
  std::optional<Tensor> x_scales = take_optional_tensor(stack[20]);
  const String dtype(stack[21]);
  const auto picks = [&](std::uint64_t mask, const std::vector<Tensor>& given) {
    return std::cmp_less_equal(std::bit_width(mask), codes.size()) &&
           std::cmp_equal(std::popcount(mask), given.size());
  };
  if (codes.size() != scales.size() || !picks(bias_mask, given_biases)) {
    throw std::invalid_argument("the codes, scales, biases and bias mask do not go together");
  }
  if (!picks(low_rank_mask, lows) || !picks(low_rank_mask, ups)) {
    throw std::invalid_argument("the lows, ups and low-rank mask do not go together");
  }

  const WeightSpec spec(format);
  if (spec.packing != Packing::own) throw std::invalid_argument("fusion needs our own layout");
  require_in_order(*spec.format, "fusion");
  std::vector<Weight> weights;
  std::vector<std::optional<Tensor>> biases(codes.size());
  auto next_bias = given_biases.begin();
  std::vector<std::optional<LowRank>> low_ranks(lows.empty() ? 0 : codes.size());
  std::size_t term = 0;
  std::uint64_t bit = 1;
  for (std::size_t i = 0; i < codes.size(); ++i, bit <<= 1) {
    weights.emplace_back(spec, static_cast<i64>(stack[12]), std::move(codes[i]),
                         std::move(scales[i]));
    if ((bias_mask & bit) != 0) biases[i] = std::move(*next_bias++);
    if ((low_rank_mask & bit) != 0) {
      low_ranks[i] = {std::move(lows[term]), std::move(ups[term])};
      ++term;
    }
  }
  const Margins margins{static_cast<i64>(stack[13]), static_cast<i64>(stack[14])};
  NormCall norm{parse_norm(norm_words, false), to_epsilon(stack[9]), std::move(norm_operands)};
  const bool has_norm = norm.norm || !norm.operands.empty();
  const auto address = [](std::optional<Tensor>& tensor) { return tensor ? &*tensor : nullptr; };
  stack[0] =
      give(fused_linear({x, weights, biases, find_dtype(dtype), find_epilogue(epilogue),
                         input_of(x), address(x_scales), address(gate), address(residual),
                         (stack[22] & 0xFF) != 0, (stack[16] & 0xFF) != 0, find_input(rounding),
                         low_ranks, margins, has_norm ? &norm : nullptr}));
}

void boxed_requantize(StableIValue* stack, std::uint64_t, std::uint64_t) {
  std::vector<Tensor> codes = take_tensors(stack[0]);
  std::vector<Tensor> scales = take_tensors(stack[1]);
  const String format(stack[2]);
  const String type(stack[4]);
  const WeightSpec spec(format);
  if (spec.packing != Packing::own || codes.size() != scales.size()) {
    throw std::invalid_argument("requantizing needs our own layout, and scales for all codes");
  }
  require_in_order(*spec.format, "requantizing");
  std::vector<Weight> weights;
  weights.reserve(codes.size());
  for (std::size_t i = 0; i < codes.size(); ++i) {
    weights.emplace_back(spec, static_cast<i64>(stack[3]), std::move(codes[i]),
                         std::move(scales[i]));
  }
  stack[0] = give(requantize(weights, find_input(type)));
}

void boxed_round_tokens(StableIValue* stack, std::uint64_t, std::uint64_t) {
  std::vector<Tensor> parts = take_tensors(stack[0]);
  const String type(stack[1]);
  const String words(stack[2]);
  std::vector<Tensor> operands = take_tensors(stack[4]);
  NormCall norm{parse_norm(words, (stack[5] & 0xFF) != 0), to_epsilon(stack[3]),
                std::move(operands)};
  stack[0] = give(round_tokens(std::move(parts), find_input(type), std::move(norm)));
}

void boxed_linear(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Tensor x = take_tensor(stack[0]);
  std::optional<Tensor> bias = take_optional_tensor(stack[5]);
  const Weight weight = take_weight(stack + 1);
  if (const std::optional<Tensor>& order = weight.order()) {
    x = permute_columns(std::move(x), *order, Direction::to_stored_order);
  }
  stack[0] = give(linear(std::move(x), weight, std::move(bias)));
}

void boxed_permute_columns(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Tensor x = take_tensor(stack[0]);
  const Tensor order = take_tensor(stack[1]);
  stack[0] = give(permute_columns(std::move(x), order, Direction::to_stored_order));
}

void boxed_experts_linear(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Tensor x = take_tensor(stack[0]);
  Tensor index = take_tensor(stack[1]);
  Tensor codes = take_tensor(stack[2]);
  Tensor scales = take_tensor(stack[3]);
  const String format(stack[4]);
  std::optional<Tensor> bias = take_optional_tensor(stack[7]);
  const String epilogue(stack[8]);
  std::optional<Tensor> routing_weights = take_optional_tensor(stack[9]);
  const WeightSpec spec(format);
  if (spec.packing != Packing::own) throw std::invalid_argument("experts need our own layout");
  require_in_order(*spec.format, "experts");
  const Weight weight(spec, static_cast<i64>(stack[5]), std::move(codes), std::move(scales));
  stack[0] = give(experts_linear({x, index, weight, static_cast<i64>(stack[6]), bias,
                                  find_epilogue(epilogue), routing_weights}));
}

void boxed_dequantize(StableIValue* stack, std::uint64_t, std::uint64_t) {
  const String dtype(stack[4]);
  const Weight weight = take_weight(stack);
  stack[0] = give(in_true_order(weight.dequantize(find_dtype(dtype)), weight));
}

void boxed_dequantize_for(StableIValue* stack, std::uint64_t, std::uint64_t) {
  const Tensor x = take_tensor(stack[0]);
  const String dtype(stack[5]);
  const Weight weight = take_weight(stack + 1);
  stack[0] = give(in_true_order(weight.dequantize(find_dtype(dtype)), weight));
}

void boxed_embedding(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Tensor indices = take_tensor(stack[0]);
  const String dtype(stack[5]);
  const Weight weight = take_weight(stack + 1);
  stack[0] = give(in_true_order(embedding(std::move(indices), weight, find_dtype(dtype)), weight));
}

template <Tensor (*kCast)(Tensor, const Format&)>
void boxed_cast(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Tensor in = take_tensor(stack[0]);
  const String format(stack[1]);
  stack[0] = give(kCast(std::move(in), find_format(format)));
}

void boxed_pack(StableIValue* stack, std::uint64_t, std::uint64_t) {
  Tensor codes = take_tensor(stack[0]);
  std::optional<Tensor> block_scales = take_optional_tensor(stack[1]);
  const String format(stack[2]);
  std::optional<Tensor> zeros = take_optional_tensor(stack[3]);
  stack[0] =
      give(pack(std::move(codes), std::move(block_scales), std::move(zeros), find_format(format)));
}

struct Kernel {
  const char* name;
  void (*function)(StableIValue*, std::uint64_t, std::uint64_t);
};

constexpr std::array kKernels{
    Kernel{"linear", boxed_linear},
    Kernel{"linear_no_grad", boxed_linear},
    Kernel{"linear.strided", boxed_linear},
    Kernel{"linear_no_grad.strided", boxed_linear},
    Kernel{"fused_linear", boxed_fused_linear},
    Kernel{"experts_linear", boxed_experts_linear},
    Kernel{"requantize", boxed_requantize},
    Kernel{"round_tokens", boxed_round_tokens},
    Kernel{"permute_columns", boxed_permute_columns},
    Kernel{"dequantize", boxed_dequantize},
    Kernel{"dequantize_for", boxed_dequantize_for},
    Kernel{"embedding", boxed_embedding},
    Kernel{"encode", boxed_cast<encode>},
    Kernel{"decode", boxed_cast<decode>},
    Kernel{"pack", boxed_pack},
};

}  // namespace
}  // namespace fpx::ops

// Returns 0 on success. The registrations last as long as the process.
extern "C" __attribute__((visibility("default"))) int fpx_register_kernels() {
  for (const char* dispatch_key : {"CPU", "CUDA"}) {
    TorchLibraryHandle library = nullptr;
    if (aoti_torch_library_init_impl("fpx", dispatch_key, "csrc/ops/register.cpp", __LINE__,
                                     &library) != 0) {
      return 1;
    }
    for (const auto& [name, function] : fpx::ops::kKernels) {
      if (torch_library_impl(library, name, function, fpx::ops::kTorch210) != 0) return 1;
    }
  }
  return 0;
}
