// The little that is needed of a GPU runtime: HIP, or CUDA's driver interface.
#pragma once

#include <memory>
#include <string>

#include "codegen/emitter.h"

namespace fpx {

using Stream = struct OpaqueStream*;
using Function = struct OpaqueFunction*;

struct LoadedKernel {
  Function function;
  Launch launch;
};

// One device. Each call leaves the thread's current device as it found it, and throws
// std::runtime_error if the runtime refuses.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual std::string target_name() const = 0;
  virtual bool is_capturing(Stream stream) const = 0;

  // For good: a captured graph may hold the function. The binary must stay too.
  virtual Function load(const KernelSource& source, const std::string& binary) const = 0;

  // `arguments` is the kernel's one parameter.
  virtual void launch(const LoadedKernel& kernel, Grid grid, Stream stream,
                      const void* arguments) const = 0;
};

std::unique_ptr<Driver> open_hip_device(int ordinal);
std::unique_ptr<Driver> open_cuda_device(int ordinal);

}  // namespace fpx
