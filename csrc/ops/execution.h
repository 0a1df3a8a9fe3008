// Where an op's work runs: on torch's CPU threads, or on its current GPU stream.
#pragma once

#include "csrc/dispatch/gpu.h"
#include "csrc/ops/tensor.h"

namespace fpx::ops {

int thread_count();

// Calls body(first, end) on ranges that cover 0 to count, none smaller than the grain.
template <class Body>
void parallel_for(i64 count, i64 grain, Body body) {
  const auto call = [](std::int64_t first, std::int64_t end, void* context) {
    (*static_cast<Body*>(context))(first, end);
  };
  check(torch_parallel_for(0, count, grain, call, &body), "run a parallel loop");
}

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
