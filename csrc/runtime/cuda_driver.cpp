#include <fmt/format.h>

#include <bit>
#include <cstring>
#include <stdexcept>

#include "csrc/runtime/cuda_api.h"
#include "csrc/runtime/driver.h"
#include "csrc/runtime/library_search.h"

namespace fpx {
namespace {

const CudaApi& cuda() {
  static const CudaApi api{[] {
    if (auto library = SharedLibrary::try_open("libcuda.so.1")) return *std::move(library);
    throw LibraryNotFound("libcuda.so.1 was not found. It comes with NVIDIA's driver.");
  }()};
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
    if (pushed_) pop_(&popped);
  }

 private:
  bool pushed_;
  decltype(CudaApi::pop_context) pop_ = cuda().pop_context;
};

// As device/hopper.h expects it.
CudaTensorMap map_of_x(const fpx::LaunchConfig& launch, const void* arguments) {
  LinearArguments<1> head{};
  std::memcpy(&head, arguments, sizeof head);
  const std::array<std::uint64_t, 2> sizes{
      static_cast<std::uint64_t>(launch.tensor_map_k * launch.input_bytes),
      static_cast<std::uint64_t>(head.size_m)};
  const std::uint64_t stride = head.x_stride * launch.input_bytes;
  const std::array<std::uint32_t, 2> box{128, static_cast<std::uint32_t>(launch.block_m)};
  const std::array<std::uint32_t, 2> steps{1, 1};
  CudaTensorMap map{};
  check(cuda().encode_map(&map, CudaApi::kMapOfBytes, 2, const_cast<void*>(head.x), sizes.data(),
                          &stride, box.data(), steps.data(), 0, CudaApi::kSwizzle128,
                          CudaApi::kPromoteTo128, 0),
        "describe the input");
  return map;
}

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int ordinal) {
    check(cuda().initialize(0), "start");
    check(cuda().get_device(&device_, ordinal), "find the device");
    check(cuda().retain_primary_context(&context_, device_), "open the device");
    check(cuda().get_attribute(&compute_units_, CudaApi::kComputeUnits, device_),
          "describe the device");
  }

  DeviceDescription describe() const override {
    int major = 0;
    int minor = 0;
    check(cuda().get_attribute(&major, CudaApi::kCapabilityMajor, device_), "describe the device");
    check(cuda().get_attribute(&minor, CudaApi::kCapabilityMinor, device_), "describe the device");
    std::array<char, 256> name{};
    check(cuda().get_name(name.data(), name.size() - 1, device_), "describe the device");
    return {name.data(), fmt::format("sm_{}{}", major, minor), cuda().library.identity()};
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
    grid.x = kernel.launch.blocks_for(grid.x, compute_units_);
    const CudaLaunchConfig config{
        .grid = {static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y), 1},
        .block = {static_cast<unsigned>(kernel.launch.threads), 1, 1},
        .shared_bytes = static_cast<unsigned>(kernel.launch.shared_bytes),
        .stream = stream,
        .attributes = &kOverlap,
        .attribute_count = kernel.launch.uses_pdl ? 1U : 0U};
    const ContextScope scope(context_);
    CudaTensorMap map =
        kernel.launch.tensor_map_k == 0 ? CudaTensorMap{} : map_of_x(kernel.launch, arguments);
    std::array<void*, 2> parameters{const_cast<void*>(arguments), &map};
    check(cuda().launch(&config, kernel.function, parameters.data(), nullptr), "launch a kernel");
  }

  DeviceMemory allocate(std::size_t bytes) const override {
    const ContextScope scope(context_);
    CudaApi::Address memory = 0;
    check(cuda().allocate(&memory, bytes), "allocate memory");
    return {std::bit_cast<u8*>(memory), [](u8* freed) { cuda().free(address(freed)); }};
  }

  void upload(u8* to, std::span<const std::byte> from, Stream stream) const override {
    const ContextScope scope(context_);
    check(cuda().upload(address(to), from.data(), from.size(), stream), "copy to the device");
    wait_for(stream);
  }

  void download(std::span<std::byte> to, const u8* from, Stream stream) const override {
    const ContextScope scope(context_);
    wait_for(stream);  // a fault in earlier work must not leave a copy queued to freed memory
    check(cuda().download(to.data(), address(from), to.size(), stream), "copy from the device");
    wait_for(stream);
  }

  void fill(u8* to, u8 value, std::size_t bytes, Stream stream) const override {
    const ContextScope scope(context_);
    check(cuda().fill(address(to), value, bytes, stream), "fill memory");
  }

  void copy(u8* to, std::span<const u8> from, Stream stream) const override {
    const ContextScope scope(context_);
    check(cuda().copy(address(to), address(from.data()), from.size(), stream),
          "copy on the device");
  }

  Interval time(const std::function<void()>& enqueue, Stream stream) const override {
    const ContextScope scope(context_);
    const OwnedEvent start = record(stream);
    enqueue();
    const OwnedEvent end = record(stream);
    const bool is_ahead = cuda().query_event(start.get()) == CudaApi::kNotReady;
    wait_for(stream);
    float taken = 0;
    check(cuda().elapsed_time(&taken, start.get(), end.get()), "read a time");
    return {taken, is_ahead};
  }

 private:
  using OwnedEvent = std::unique_ptr<OpaqueEvent, int (*)(Event)>;

  static CudaApi::Address address(const u8* memory) {
    return std::bit_cast<CudaApi::Address>(memory);
  }

  static OwnedEvent record(Stream stream) {
    Event event = nullptr;
    check(cuda().create_event(&event, 0), "make an event");
    OwnedEvent owned(event, cuda().destroy_event);
    check(cuda().record_event(event, stream), "record an event");
    return owned;
  }

  static void wait_for(Stream stream) { check(cuda().synchronize(stream), "finish its work"); }

  int device_ = 0;
  int compute_units_ = 0;
  CudaApi::Context context_ = nullptr;
};

}  // namespace

RuntimeDescription describe_cuda() {
  RuntimeDescription runtime{cuda().library.path().string(), 0, 0, {}};
  try {
    check(cuda().get_version(&runtime.version), "tell its version");
    check(cuda().initialize(0), "start");
    check(cuda().count_devices(&runtime.devices), "count the devices");
  } catch (const std::runtime_error& error) {
    runtime.error = error.what();
  }
  return runtime;
}

std::unique_ptr<Driver> open_cuda_device(int ordinal) {
  return std::make_unique<CudaDriver>(ordinal);
}

}  // namespace fpx
