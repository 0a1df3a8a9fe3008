// What a kernel's first use borrows from whoever asked for it.
#pragma once

#include <cstddef>
#include <span>
#include <stdexcept>
#include <string>

#include "codegen/plan.h"
#include "csrc/runtime/driver.h"

namespace fpx {

struct LoadedPlan : Plan {
  // Null for a dequantize or epilogue kernel that failed its check. The op then has a slower way.
  std::vector<const LoadedKernel*> kernels;
  std::string reason;  // why this is not the default path, if it is not
};

class Caller {
 public:
  virtual ~Caller() = default;

  virtual Stream stream() const = 0;

  // For use on that stream. torch keeps the memory that it has freed, so the driver may have none.
  virtual DeviceMemory allocate(std::size_t bytes) const = 0;

  // Whether the vendor's library takes the plan's 8-bit GEMM, which only a try can show.
  virtual bool vendor_accepts(const LoadedPlan&) const { return true; }

  // Whether a choice may depend on a timing. If so, `run` queues the call in that way.
  virtual bool allows_timing() const { return false; }
  virtual bool wants_tuning() const { return false; }  // of configs too, and on any GPU
  virtual void run(const LoadedPlan&) const {
    throw std::logic_error("this caller cannot be timed");
  }
  // The device memory that a model would have in its cache at this call.
  virtual std::span<const u8> activations() const { return {}; }
};

// For use without torch.
class PlainCaller : public Caller {
 public:
  PlainCaller(const Driver& driver, Stream stream) : driver_(driver), stream_(stream) {}

  Stream stream() const override { return stream_; }
  DeviceMemory allocate(std::size_t bytes) const override { return driver_.allocate(bytes); }

 private:
  const Driver& driver_;
  Stream stream_;
};

}  // namespace fpx
