// One launch of a kernel, with the device memory that it needs.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "csrc/runtime/caller.h"
#include "csrc/runtime/launch.h"

namespace fpx {

class Trial {
 public:
  Trial(const LoadedKernel& kernel, const Driver& driver, const Caller& caller)
      : kernel_(kernel), driver_(driver), caller_(caller) {}

  // `count` items, which repeat the pattern.
  template <class T>
  const T* input(const std::vector<T>& pattern, std::size_t count) {
    u8* const memory = allocate(count * sizeof(T));
    for (std::size_t first = 0; first < count; first += pattern.size()) {
      const std::span part(pattern.data(), std::min(pattern.size(), count - first));
      driver_.upload(memory + first * sizeof(T), std::as_bytes(part), caller_.stream());
    }
    return reinterpret_cast<const T*>(memory);
  }

  template <class T>
  const T* input(const std::vector<T>& items) {
    return input(items, items.size());
  }

  // Filled with NaN, and followed by more that must stay so.
  u8* output(std::size_t bytes) {
    u8* const memory = allocate(bytes + kGuardBytes);
    driver_.fill(memory, kPoison, bytes + kGuardBytes, caller_.stream());
    guards_.push_back(memory + bytes);
    return memory;
  }

  // Returns whether it kept inside its outputs.
  bool launch(i64 size, const void* arguments) const {
    driver_.launch(kernel_, kernel_.launch.grid(size), caller_.stream(), arguments);
    return kept_inside();
  }

  bool launch(const LinearArguments<kMaxSegments>& arguments) {
    // Half of the tiles are split, whatever a call of this size would do.
    const LaunchConfig& config = kernel_.launch;
    const Schedule schedule =
        config.schedule(arguments.size_m, config.grid(arguments.size_m).x / 2);
    launch_linear(driver_, kernel_, caller_.stream(), arguments, schedule,
                  schedule.scratch_bytes > 0 ? output(schedule.scratch_bytes) : nullptr);
    return kept_inside();
  }

  bool launch(const DequantizeArguments<kMaxSegments>& arguments, i64 weights) const {
    launch_dequantize(driver_, kernel_, caller_.stream(), arguments, weights);
    return kept_inside();
  }

  bool launch(const RequantizeArguments& arguments, i64 weights) const {
    launch_requantize(driver_, kernel_, caller_.stream(), arguments, weights);
    return kept_inside();
  }

  template <class T>
  std::vector<T> read(const void* from, std::size_t count) const {
    std::vector<T> items(count);
    driver_.download(std::as_writable_bytes(std::span(items)), static_cast<const u8*>(from),
                     caller_.stream());
    return items;
  }

 private:
  static constexpr std::size_t kGuardBytes = 4096;
  static constexpr u8 kPoison = 0xFF;

  bool kept_inside() const {
    return std::ranges::all_of(guards_, [&](const u8* guard) {
      return read<u8>(guard, kGuardBytes) == std::vector<u8>(kGuardBytes, kPoison);
    });
  }

  u8* allocate(std::size_t bytes) { return memory_.emplace_back(caller_.allocate(bytes)).get(); }

  const LoadedKernel& kernel_;
  const Driver& driver_;
  const Caller& caller_;
  std::vector<DeviceMemory> memory_;
  std::vector<const u8*> guards_;
};

}  // namespace fpx
