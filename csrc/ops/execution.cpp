#include "csrc/ops/execution.h"

#include <stdexcept>

#include "csrc/runtime/shared_library.h"

namespace fpx::ops {
namespace {

// torch's ROCm build keeps the CUDA names.
struct TorchGpu {
  Vendor vendor;
  SharedLibrary library;

  decltype(&aoti_torch_get_current_cuda_stream) stream =
      library["aoti_torch_get_current_cuda_stream"];
  decltype(&aoti_torch_cuda_mm_out) mm = library["aoti_torch_cuda_mm_out"];
  decltype(&aoti_torch_cuda_addmm_out) addmm = library["aoti_torch_cuda_addmm_out"];
};

TorchGpu find_torch_gpu() {
  if (const auto hip = SharedLibrary::if_loaded("libtorch_hip.so")) return {Vendor::amd, *hip};
  if (const auto cuda = SharedLibrary::if_loaded("libtorch_cuda.so")) {
    return {Vendor::nvidia, *cuda};
  }
  throw std::runtime_error("torch has loaded neither libtorch_hip.so nor libtorch_cuda.so");
}

const TorchGpu& torch_gpu() {
  static const TorchGpu found = find_torch_gpu();
  return found;
}

}  // namespace

int thread_count() {
  std::uint32_t threads = 1;
  check(torch_get_num_threads(&threads), "count its threads");
  return static_cast<int>(threads);
}

Gpu& gpu_of(Device device) { return Gpu::get(torch_gpu().vendor, device.index); }

Stream current_stream(Device device) {
  void* stream = nullptr;
  check(torch_gpu().stream(device.index, &stream), "give its current stream");
  return static_cast<Stream>(stream);
}

void gpu_matmul(const Tensor& out, const Tensor& left, const Tensor& right, const Tensor* bias) {
  check(bias != nullptr
            ? torch_gpu().addmm(out.handle(), bias->handle(), left.handle(), right.handle(), 1, 1)
            : torch_gpu().mm(out.handle(), left.handle(), right.handle()),
        "multiply two matrices");
}

}  // namespace fpx::ops
