// The stand-in's devices, and what lives on them. stand_in.py sets the variables that are read
// here.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <sstream>
#include <vector>

#include "status.h"

namespace stand_in {

inline std::string setting(const char* variable) {
  const char* const value = std::getenv(variable);
  return value != nullptr ? value : "";
}

// It returns the milliseconds that it would have taken.
using Work = std::function<double()>;
using Graph = std::vector<Work>;

enum Capture : int { kNone, kActive, kInvalidated };

// It passes only while the host waits for a stream, or when a test says so.
inline double host_clock = 0;

// Work waits until someone waits for it, so a result that is read too soon, or behind another
// stream, is never there by luck. No stream waits for another, the null stream included.
struct Stream {
  int device;
  std::deque<std::pair<double, Work>> queue{};  // each with the time at which it was queued
  double clock = 0;
  Capture capture = kNone;
  Graph captured{};

  void submit(Work work) {
    require(capture != kInvalidated, kCaptureInvalidated, "the capture has failed");
    if (capture == kActive) {
      captured.push_back(std::move(work));
    } else {
      queue.emplace_back(host_clock, std::move(work));
    }
  }

  double next_start() const { return std::max(clock, queue.front().first); }

  void run_next() {
    clock = next_start();
    const Work work = std::move(queue.front().second);
    queue.pop_front();
    clock += work();
  }

  void drain() {
    while (!queue.empty()) run_next();
    host_clock = std::max(host_clock, clock);
  }
};

struct Device {
  std::string target;
  Stream* null_stream;
  std::map<const char*, std::size_t> allocations{};
  // For the model of its cache: the bytes moved so far, and that count at each address's last use.
  std::size_t traffic = 0;
  std::map<const char*, std::size_t> last_use{};

  // Returns whether it was in the cache, which is as large as RDNA3's.
  bool touch(const char* address, std::size_t bytes) {
    constexpr std::size_t kCacheBytes = std::size_t{96} << 20;
    const bool was_cached = last_use.contains(address) && traffic - last_use[address] < kCacheBytes;
    last_use[address] = traffic += bytes;
    return was_cached;
  }
};

struct State {
  std::vector<Device> devices;
  std::list<Stream> streams;

  State() {
    std::istringstream targets(setting("STAND_IN_TARGETS"));
    for (std::string target; targets >> target;) {
      devices.push_back({target, &streams.emplace_back(Stream{static_cast<int>(devices.size())})});
    }
  }
};

inline State& state() {
  static State& only = *new State;
  return only;
}

inline thread_local int current_device = 0;

inline Device& device_at(int ordinal) {
  require(!state().devices.empty(), kNoDevice, "no target is set");
  require(ordinal >= 0 && ordinal < std::ssize(state().devices), kInvalidDevice, "no such device");
  return state().devices[ordinal];
}

inline Stream& find_stream(Stream* handle) {
  if (handle == nullptr) return *device_at(current_device).null_stream;
  for (Stream& stream : state().streams) {
    if (&stream == handle) return stream;
  }
  std::fputs("stand-in HIP: an invalid stream, on which ROCm 7 crashes\n", stderr);
  std::abort();
}

// For calls that would wait for the GPU. As in torch's global capture mode, they spoil a capture.
inline void forbid_capture() {
  for (Stream& stream : state().streams) {
    if (stream.capture == kNone) continue;
    stream.capture = kInvalidated;
    throw Refusal{kCaptureUnsupported, "a stream is being captured"};
  }
}

}  // namespace stand_in
