// The op for mixtures of experts: each pair of a token and a slot is multiplied by the weight of
// the expert that it is routed to. torch_fpx_backend/_experts_op.py describes its arguments.
#pragma once

#include <optional>

#include "csrc/ops/weight.h"

namespace fpx::ops {

// The tensors are handles of the call's own, which may be rebound to copies.
struct ExpertsCall {
  Tensor& x;             // [T, K] or [T, slots, K]
  Tensor& index;         // [T, slots]
  const Weight& weight;  // of all experts, each padded to whole tiles
  i64 size_n;            // of one expert
  std::optional<Tensor>& bias;
  Epilogue epilogue;
  std::optional<Tensor>& routing_weights;

  Dtype dtype() const;
  i64 tokens() const { return index.sizes()[0]; }
  i64 slots() const { return index.sizes()[1]; }
  bool shares_x() const { return x.sizes().size() == 2; }
  i64 expert_rows() const { return ceil_div(size_n, kTileN) * kTileN; }
  i64 experts() const { return weight.size_n() / expert_rows(); }
  i64 operands() const { return info(epilogue).operands; }
  i64 output_width() const { return size_n / operands(); }
};

Tensor experts_linear(const ExpertsCall& call);

// `products` is dense, with a row for each pair. If the call has routing weights, `sums` gets each
// token's weighted sum.
void run_experts_on_gpu(const ExpertsCall& call, const Tensor& products, const Tensor* sums);

// The same on any device, with one linear for each expert. The host reads the routing.
void run_expert_by_expert(const ExpertsCall& call, const Tensor& products, const Tensor* sums);

}  // namespace fpx::ops
