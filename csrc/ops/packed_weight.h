// A quantized weight as the ops receive it.
#pragma once

#include "codegen/problem.h"
#include "csrc/cpu/linear.h"
#include "csrc/ops/tensor.h"

namespace fpx::ops {

class PackedWeight {
 public:
  // Throws std::invalid_argument unless the parts agree, so that no kernel reads past an end.
  PackedWeight(Tensor codes, Tensor scales, const Format& format, i64 depth);

  i64 rows() const { return scales_.sizes()[0]; }
  i64 depth() const { return depth_; }
  Device device() const { return codes_.device(); }
  const u8* codes() const { return codes_.data<const u8>(); }
  const float* scales() const { return scales_.data<const float>(); }

  Problem problem(Dtype dtype, bool has_bias) const;
  cpu::Weight on_cpu() const;

  // [N, K]
  Tensor dequantize(Dtype dtype) const;

 private:
  Tensor dequantize_on_cpu(Dtype dtype) const;
  Tensor dequantize_with_aten(Dtype dtype) const;

  Tensor codes_;
  Tensor scales_;
  const Format* format_;
  i64 depth_;
};

// The shape of `codes`.
std::array<std::int64_t, 3> packed_shape(const Format& format, i64 rows, i64 depth);

void require_device(const Tensor& tensor, std::string_view name, Device of_weight);

}  // namespace fpx::ops
