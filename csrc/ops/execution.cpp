#include "csrc/ops/execution.h"

#include <atomic>
#include <functional>
#include <stdexcept>

#include "csrc/base/log.h"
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
  decltype(&aoti_torch_cuda__int_mm_out) int_mm = library["aoti_torch_cuda__int_mm_out"];
  decltype(&aoti_torch_cuda__scaled_mm_out) scaled_mm = library["aoti_torch_cuda__scaled_mm_out"];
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

Stream current_stream(Device device) {
  void* stream = nullptr;
  check(torch_gpu().stream(device.index, &stream), "give its current stream");
  return static_cast<Stream>(stream);
}

// The stable interface has no such query, and Python is too slow to ask at every call.
std::function<bool()> find_determinism_query() {
  try {
    const SharedLibrary torch("libtorch_cpu.so");
    void* (*const context)() = torch["_ZN2at13globalContextEv"];
    bool (*const is_on)(void*) = torch["_ZNK2at7Context23deterministicAlgorithmsEv"];
    return [=] { return is_on(context()); };
  } catch (const std::runtime_error&) {
    return [] {
      static std::atomic_flag warned;
      if (!warned.test_and_set()) {
        log(LogLevel::warning,
            "this torch does not say whether it must be deterministic, so no kernel is timed");
      }
      return true;
    };
  }
}

}  // namespace

TorchCaller::TorchCaller(Device device)
    : device_(device),
      gpu_(Gpu::get(torch_gpu().vendor, device.index)),
      stream_(current_stream(device)) {}

void TorchCaller::launch(const LoadedKernel& kernel, i64 size, const void* arguments) const {
  gpu_.driver().launch(kernel, kernel.launch.grid(size), stream_, arguments);
}

DeviceMemory TorchCaller::allocate(std::size_t bytes) const {
  const auto owner = std::make_shared<Tensor>(
      Tensor::empty(dims(static_cast<i64>(bytes)), aoti_torch_dtype_uint8(), device_));
  return {owner, owner->data<u8>()};
}

bool wants_determinism() {
  static const auto is_on = find_determinism_query();
  return is_on();
}

void gpu_matmul(const Tensor& out, const Tensor& left, const Tensor& right, const Tensor* bias) {
  check(bias != nullptr
            ? torch_gpu().addmm(out.handle(), bias->handle(), left.handle(), right.handle(), 1, 1)
            : torch_gpu().mm(out.handle(), left.handle(), right.handle()),
        "multiply two matrices");
}

bool gpu_int8_matmul(const Tensor& out, const Tensor& left, const Tensor& right) {
  return torch_gpu().int_mm(out.handle(), left.handle(), right.handle()) == 0;
}

bool gpu_fp8_matmul(const Tensor& out, const Tensor& left, const Tensor& right,
                    const Tensor& left_scales, const Tensor& right_scales, const Tensor* bias) {
  // The matrix unit's own sums, as in our fused kernels.
  constexpr bool kFastAccumulation = true;
  AtenTensorHandle bias_handle = bias != nullptr ? bias->handle() : nullptr;
  std::int32_t dtype = out.dtype();
  return torch_gpu().scaled_mm(out.handle(), left.handle(), right.handle(), left_scales.handle(),
                               right_scales.handle(), bias != nullptr ? &bias_handle : nullptr,
                               nullptr, &dtype, kFastAccumulation) == 0;
}

}  // namespace fpx::ops
