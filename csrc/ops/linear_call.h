// Weights that multiply one input, and what becomes of the products.
#pragma once

#include <optional>
#include <span>

#include "csrc/ops/norm.h"
#include "csrc/ops/weight.h"

namespace fpx::ops {

// low * up^T, of shapes [M, R] and [N, R].
struct LowRank {
  Tensor low;
  Tensor up;
};

// The tensors are handles of the call's own, which may be rebound to copies.
struct LinearCall {
  Tensor& x;
  std::span<const Weight> weights;
  std::span<std::optional<Tensor>> biases;  // one for each weight
  Dtype dtype;
  Epilogue epilogue = Epilogue::identity;
  InputType input = InputType::same;
  Tensor* x_scales = nullptr;
  Tensor* gate = nullptr;
  Tensor* residual = nullptr;
  bool autotunes = false;
  bool concatenates = false;
  InputType output = InputType::same;
  std::span<std::optional<LowRank>>
      low_ranks{};  // NOLINT(*-member-init): none, or one for each weight
  Margins margins{};
  NormCall* norm = nullptr;  // of x

  i64 size_k() const { return weights.front().size_k(); }
  i64 size_m() const { return x.count() / size_k(); }
  std::size_t operands() const { return info(epilogue).operands; }

  LowRank* low_rank(std::size_t weight) const {
    if (low_ranks.empty()) return nullptr;
    std::optional<LowRank>& term = low_ranks[weight];
    return term ? &*term : nullptr;
  }

  // Which output a weight's product goes to.
  std::size_t output_of(std::size_t weight) const { return concatenates ? 0 : weight / operands(); }

  // The shape of that weight's product.
  Shape shape(std::size_t weight) const;
  Problem problem() const;

  // Copies what a kernel could not read in place.
  EpilogueInputs fused() const;

  InputNorm input_norm() const;

  // 8-bit activations as float32, in the usual order and times their scales.
  Tensor widened_x() const;
};

// Each writes one dense tensor for each output. No size is 0. A rounded output is followed by its
// scales.
void run_on_cpu(const LinearCall& call, std::span<const Tensor> outputs);
void run_on_gpu(const LinearCall& call, std::span<const Tensor> outputs);

// The epilogue alone, for tensors on any device. `out` may be the first operand, and has
// scales if the call rounds it.
void finish_on_cpu(const LinearCall& call, std::span<const Tensor> operands, const Tensor& out,
                   const Tensor* out_scales);

}  // namespace fpx::ops
