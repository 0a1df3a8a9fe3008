#include <fmt/format.h>

#include <stdexcept>

#include "csrc/runtime/cuda_api.h"
#include "csrc/runtime/driver.h"

namespace fpx {
namespace {

const CudaApi& cuda() {
  static const CudaApi api{SharedLibrary("libcuda.so.1")};
  return api;
}

void check(int status, const char* action) {
  if (status == 0) return;
  const char* text = nullptr;
  cuda().error_string(status, &text);
  throw std::runtime_error(
      fmt::format("CUDA failed to {}: {} (error {})", action, text ? text : "", status));
}

class ContextScope {
 public:
  explicit ContextScope(CudaApi::Context context) {
    CudaApi::Context current = nullptr;
    check(cuda().current_context(&current), "tell the current device");
    pushed_ = current != context;
    if (pushed_) check(cuda().push_context(context), "select the device");
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    CudaApi::Context popped = nullptr;
    if (pushed_) cuda().pop_context(&popped);
  }

 private:
  bool pushed_;
};

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int ordinal) {
    check(cuda().initialize(0), "start");
    check(cuda().get_device(&device_, ordinal), "find the device");
    check(cuda().retain_primary_context(&context_, device_), "open the device");
  }

  std::string target_name() const override {
    int major = 0;
    int minor = 0;
    check(cuda().get_attribute(&major, CudaApi::kCapabilityMajor, device_), "describe the device");
    check(cuda().get_attribute(&minor, CudaApi::kCapabilityMinor, device_), "describe the device");
    return fmt::format("sm_{}{}", major, minor);
  }

  bool is_capturing(Stream stream) const override {
    const ContextScope scope(context_);
    int status = 0;
    check(cuda().is_capturing(stream, &status), "query the stream");
    return status != 0;
  }

  Function load(const KernelSource& source, const std::string& binary) const override {
    const ContextScope scope(context_);
    CudaApi::Module module = nullptr;
    Function function = nullptr;
    check(cuda().load_module(&module, binary.data()), "load a kernel");
    check(cuda().get_function(&function, module, source.name.c_str()), "find a kernel");
    check(cuda().set_function_attribute(function, CudaApi::kMaxDynamicSharedBytes,
                                        source.launch.shared_bytes),
          "reserve shared memory");
    return function;
  }

  void launch(const LoadedKernel& kernel, Grid grid, Stream stream,
              const void* arguments) const override {
    static constexpr CudaLaunchAttribute kOverlap{CudaApi::kProgrammaticStreamSerialization, {1}};
    const CudaLaunchConfig config{.grid = {unsigned(grid.x), unsigned(grid.y), 1},
                                  .block = {unsigned(kernel.launch.threads), 1, 1},
                                  .shared_bytes = unsigned(kernel.launch.shared_bytes),
                                  .stream = stream,
                                  .attributes = &kOverlap,
                                  .attribute_count = kernel.launch.overlaps_previous ? 1U : 0U};
    const ContextScope scope(context_);
    void* parameter = const_cast<void*>(arguments);
    check(cuda().launch(&config, kernel.function, &parameter, nullptr), "launch a kernel");
  }

 private:
  int device_ = 0;
  CudaApi::Context context_ = nullptr;
};

}  // namespace

std::unique_ptr<Driver> open_cuda_device(int ordinal) {
  return std::make_unique<CudaDriver>(ordinal);
}

}  // namespace fpx
