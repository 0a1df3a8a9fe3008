// A quantized weight as the ops receive it.
#pragma once

#include <optional>

#include "codegen/problem.h"
#include "csrc/cpu/linear.h"
#include "csrc/ops/execution.h"

namespace fpx::ops {

class Weight {
 public:
  // Throws std::invalid_argument unless the parts agree, so that no kernel reads past an end.
  Weight(const WeightSpec& spec, i64 size_k, Tensor codes, std::optional<Tensor> scales,
         std::optional<Tensor> block_scales = {}, std::optional<Tensor> zeros = {});

  i64 size_n() const { return view_.size_n; }
  i64 size_k() const { return view_.size_k; }
  Device device() const { return codes_.device(); }
  const WeightData& data() const { return view_.data; }
  const cpu::Weight& on_cpu() const { return view_; }

  // The last row of tiles, of a format with a permutation. All else here leaves that out, and
  // works on the columns as they are stored.
  const std::optional<Tensor>& order() const { return order_; }

  Problem problem(Dtype dtype, bool has_bias) const {
    return plain_problem(view_, dtype, has_bias);
  }

  // A view of some rows, in our layout. The first must start a tile.
  Weight rows(i64 first, i64 count) const;

  // Of a weight in our layout.
  Weight copied_to_cpu() const;

  // [N, K]
  Tensor dequantize(Dtype dtype) const;
  // The same on a GPU with no kernel of ours, for when that has failed its check.
  Tensor dequantize_slowly(Dtype dtype) const;

 private:
  void dequantize_with_aten(const Tensor& scales, const Tensor& out) const;
  void dequantize_through_cpu(const Tensor& out) const;

  Tensor codes_;
  std::optional<Tensor> scales_;
  std::optional<Tensor> block_scales_;
  std::optional<Tensor> zeros_;
  std::optional<Tensor> order_;
  cpu::Weight view_{};
};

void require_device(const Tensor& tensor, std::string_view name, Device of_weight);

}  // namespace fpx::ops
