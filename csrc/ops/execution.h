// Where an op's work runs: on torch's CPU threads, or on its current GPU stream.
#pragma once

#include "csrc/dispatch/gpu.h"
#include "csrc/ops/tensor.h"
#include "csrc/ops/threads.h"

namespace fpx::ops {

// torch's current stream and its allocator, on one GPU.
class TorchCaller : public Caller {
 public:
  explicit TorchCaller(Device device);

  Gpu& gpu() const { return gpu_; }
  void launch(const LoadedKernel& kernel, i64 size, const void* arguments) const;

  Stream stream() const final { return stream_; }
  DeviceMemory allocate(std::size_t bytes) const final;

 private:
  Device device_;
  Gpu& gpu_;
  Stream stream_;
};

// Whether torch.use_deterministic_algorithms is on.
bool wants_determinism();

// out = left * right + bias, by the vendor's library. Neither autograd nor autocast sees it.
void gpu_matmul(const Tensor& out, const Tensor& left, const Tensor& right, const Tensor* bias);

// The same in 8 bits, where `right` is column-major. They return whether torch took the call.
[[nodiscard]] bool gpu_int8_matmul(const Tensor& out, const Tensor& left, const Tensor& right);
// The scales are [M, 1] and [1, N], or one number each.
[[nodiscard]] bool gpu_fp8_matmul(const Tensor& out, const Tensor& left, const Tensor& right,
                                  const Tensor& left_scales, const Tensor& right_scales,
                                  const Tensor* bias);

}  // namespace fpx::ops
