// The little that is needed of a GPU runtime: HIP, or CUDA's driver interface.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "codegen/emitter.h"

namespace fpx {

using Stream = struct OpaqueStream*;
using Function = struct OpaqueFunction*;
using Event = struct OpaqueEvent*;

// Points to the device's memory, and frees it.
using DeviceMemory = std::shared_ptr<u8>;

struct LoadedKernel {
  Function function;
  LaunchConfig launch;
};

struct DeviceDescription {
  std::string name;
  std::string target;
  std::string runtime;  // differs between two builds of it
};

struct Interval {
  float milliseconds;
  bool was_queued_ahead;  // whether the host had queued all of it before the GPU began
};

// One device. Each call leaves the thread's current device as it found it, and throws
// std::runtime_error if the runtime refuses.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual DeviceDescription describe() const = 0;
  virtual bool is_capturing(Stream stream) const = 0;

  // For good: a captured graph may hold the function. The binary must stay too.
  virtual Function load(const KernelSource& source, const std::string& binary) const = 0;

  // `arguments` is the kernel's one parameter.
  virtual void launch(const LoadedKernel& kernel, Grid grid, Stream stream,
                      const void* arguments) const = 0;

  // The rest serves a kernel's first use. Copies to and from the host return when they are done.
  virtual DeviceMemory allocate(std::size_t bytes) const = 0;
  virtual void upload(u8* to, std::span<const std::byte> from, Stream stream) const = 0;
  virtual void download(std::span<std::byte> to, const u8* from, Stream stream) const = 0;
  virtual void fill(u8* to, u8 value, std::size_t bytes, Stream stream) const = 0;
  virtual void copy(u8* to, std::span<const u8> from, Stream stream) const = 0;
  virtual Interval time(const std::function<void()>& enqueue, Stream stream) const = 0;
};

std::unique_ptr<Driver> open_hip_device(int ordinal);
std::unique_ptr<Driver> open_cuda_device(int ordinal);

struct RuntimeDescription {
  std::string path;
  int version;
  int devices;
  std::string error;  // why it finds no device, if it says
};

// Throw LibraryNotFound where the runtime is not installed.
RuntimeDescription describe_hip();
RuntimeDescription describe_cuda();

}  // namespace fpx
