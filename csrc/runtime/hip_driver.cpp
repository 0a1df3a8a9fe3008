#include <fmt/format.h>

#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "csrc/runtime/driver.h"
#include "csrc/runtime/hip_api.h"
#include "csrc/runtime/library_search.h"

namespace fpx {
namespace {

const HipApi& hip() {
  static const HipApi api{open_library(
      {"libamdhip64", "FPX_HIP", {}, "Install ROCm 6.3 or later, or set FPX_HIP to the file."})};
  return api;
}

void check(int status, const char* action) {
  if (status == 0) return;
  // From ROCm 7 an error stays until it is read, and would surface in torch's next call.
  hip().take_last_error();
  const char* const text = hip().error_string(status);
  throw std::runtime_error(
      fmt::format("HIP failed to {}: {} (error {})", action, text ? text : "", status));
}

class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    check(hip().get_device(&previous_), "tell the current device");
    if (previous_ != device_) check(hip().set_device(device_), "select the device");
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_ != device_) hip().set_device(previous_);
  }

 private:
  int device_;
  int previous_ = 0;
};

class HipDriver final : public Driver {
 public:
  explicit HipDriver(int ordinal) : ordinal_(ordinal) {}

  DeviceDescription describe() const override {
    HipDeviceProperties properties{};
    check(hip().get_properties(&properties, ordinal_), "describe the device");
    const auto text = [](const auto& field) {
      return std::string(field.data(), strnlen(field.data(), field.size()));
    };
    return {text(properties.name), text(properties.gcn_arch_name), hip().library.identity()};
  }

  bool is_capturing(Stream stream) const override {
    const DeviceScope scope(ordinal_);
    int status = 0;
    check(hip().is_capturing(stream, &status), "query the stream");
    return status != 0;
  }

  Function load(const KernelSource& source, const std::string& binary) const override {
    const DeviceScope scope(ordinal_);
    HipApi::Module module = nullptr;
    Function function = nullptr;
    check(hip().load_module(&module, binary.data()), "load a kernel");
    check(hip().get_function(&function, module, source.name.c_str()), "find a kernel");
    return function;
  }

  void launch(const LoadedKernel& kernel, Grid grid, Stream stream,
              const void* arguments) const override {
    // ROCm 6 does not check this during a capture.
    if (grid.x * kernel.launch.threads > std::numeric_limits<std::uint32_t>::max()) {
      throw std::invalid_argument("the problem is too large for one HIP launch");
    }
    const DeviceScope scope(ordinal_);
    void* parameter = const_cast<void*>(arguments);
    check(hip().launch(kernel.function, grid.x, grid.y, 1, kernel.launch.threads, 1, 1,
                       kernel.launch.shared_bytes, stream, &parameter, nullptr),
          "launch a kernel");
  }

  DeviceMemory allocate(std::size_t bytes) const override {
    const DeviceScope scope(ordinal_);
    void* memory = nullptr;
    check(hip().allocate(&memory, bytes), "allocate memory");
    return {static_cast<u8*>(memory), hip().free};
  }

  void upload(u8* to, std::span<const std::byte> from, Stream stream) const override {
    const DeviceScope scope(ordinal_);
    check(hip().upload(to, from.data(), from.size(), stream), "copy to the device");
    wait_for(stream);
  }

  void download(std::span<std::byte> to, const u8* from, Stream stream) const override {
    const DeviceScope scope(ordinal_);
    wait_for(stream);  // a fault in earlier work must not leave a copy queued to freed memory
    check(hip().download(to.data(), const_cast<u8*>(from), to.size(), stream),
          "copy from the device");
    wait_for(stream);
  }

  void fill(u8* to, u8 value, std::size_t bytes, Stream stream) const override {
    const DeviceScope scope(ordinal_);
    check(hip().fill(to, value, bytes, stream), "fill memory");
  }

  void copy(u8* to, std::span<const u8> from, Stream stream) const override {
    const DeviceScope scope(ordinal_);
    check(hip().copy(to, const_cast<u8*>(from.data()), from.size(), stream), "copy on the device");
  }

  Interval time(const std::function<void()>& enqueue, Stream stream) const override {
    const DeviceScope scope(ordinal_);
    const OwnedEvent start = record(stream);
    enqueue();
    const OwnedEvent end = record(stream);
    const bool is_ahead = hip().query_event(start.get()) == HipApi::kNotReady;
    if (is_ahead) hip().take_last_error();  // some releases keep even this as an error
    wait_for(stream);
    float taken = 0;
    check(hip().elapsed_time(&taken, start.get(), end.get()), "read a time");
    return {taken, is_ahead};
  }

 private:
  using OwnedEvent = std::unique_ptr<OpaqueEvent, int (*)(Event)>;

  static OwnedEvent record(Stream stream) {
    Event event = nullptr;
    check(hip().create_event(&event), "make an event");
    OwnedEvent owned(event, hip().destroy_event);
    check(hip().record_event(event, stream), "record an event");
    return owned;
  }

  static void wait_for(Stream stream) { check(hip().synchronize(stream), "finish its work"); }

  int ordinal_;
};

}  // namespace

RuntimeDescription describe_hip() {
  RuntimeDescription runtime{hip().library.path().string(), 0, 0, {}};
  try {
    check(hip().get_version(&runtime.version), "tell its version");
    check(hip().count_devices(&runtime.devices), "count the devices");
  } catch (const std::runtime_error& error) {
    runtime.error = error.what();
  }
  return runtime;
}

std::unique_ptr<Driver> open_hip_device(int ordinal) {
  return std::make_unique<HipDriver>(ordinal);
}

}  // namespace fpx
