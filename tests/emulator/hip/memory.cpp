// The stand-in's entry points for device memory.
#include <cstring>
#include <new>

#include "call.h"

namespace stand_in {
namespace {

constexpr std::align_val_t kAlignment{256};
constexpr double kCopyMilliseconds = 0.001;
constexpr double kBytesInAMillisecond = 1e9;

Stream& stream_for_range(Call& call, Stream* handle, const char* begin, std::size_t bytes) {
  call.note("stream", handle);
  call.note("bytes", bytes);
  Stream& stream = find_stream(handle);
  for (const auto& [start, size] : device_at(stream.device).allocations) {
    if (begin >= start && begin + bytes <= start + size) return stream;
  }
  throw Refusal{kInvalidValue, "the range is in no allocation of the stream's device"};
}

}  // namespace

extern "C" {

int hipMalloc(char** address, std::size_t bytes) {
  return serve(__func__, [&](Call& call) {
    call.note("bytes", bytes);
    forbid_capture();
    Device& device = device_at(current_device);
    const std::string limit = setting("STAND_IN_LARGEST_ALLOCATION");
    require(bytes <= (limit.empty() ? std::size_t{1} << 30 : std::stoul(limit)), kOutOfMemory,
            "over the stand-in's limit");
    *address = nullptr;
    if (bytes == 0) return;
    *address = static_cast<char*>(operator new(bytes, kAlignment));
    std::memset(*address, 0xFF, bytes);  // NaN in every float type
    device.allocations[*address] = bytes;
  });
}

int hipFree(char* address) {
  return serve(__func__, [&](Call&) {
    if (address == nullptr) return;
    forbid_capture();
    for (Stream& stream : state().streams) {
      if (device_at(stream.device).allocations.contains(address)) stream.drain();
    }
    std::size_t erased = 0;
    for (Device& device : state().devices) erased += device.allocations.erase(address);
    require(erased == 1, kInvalidValue, "no allocation starts there");
    operator delete(address, kAlignment);
  });
}

int hipMemsetD8Async(char* to, unsigned char value, std::size_t bytes, Stream* stream) {
  return serve(__func__, [&](Call& call) {
    stream_for_range(call, stream, to, bytes).submit([=, device = current_device] {
      std::memset(to, value, bytes);
      device_at(device).touch(to, bytes);
      return kCopyMilliseconds + static_cast<double>(bytes) / kBytesInAMillisecond;
    });
  });
}

int hipMemcpyDtoDAsync(char* to, const char* from, std::size_t bytes, Stream* stream) {
  return serve(__func__, [&](Call& call) {
    stream_for_range(call, stream, to, bytes);
    stream_for_range(call, stream, from, bytes).submit([=, device = current_device] {
      std::memcpy(to, from, bytes);
      device_at(device).touch(from, bytes);
      return kCopyMilliseconds;
    });
  });
}

// Not HIP's. It stands for a kernel that takes these microseconds, with that address in the cache
// or not, and for the host's own microseconds before it is launched.
int standInRead(const char* address, std::size_t warm, std::size_t cold, std::size_t host,
                Stream* stream) {
  return serve(__func__, [&](Call& call) {
    host_clock += static_cast<double>(host) / 1000;
    stream_for_range(call, stream, address, 1).submit([=, device = current_device] {
      return static_cast<double>(device_at(device).touch(address, 1) ? warm : cold) / 1000;
    });
  });
}

// Pageable memory is read before the call returns.
int hipMemcpyHtoDAsync(char* to, const char* from, std::size_t bytes, Stream* stream) {
  return serve(__func__, [&](Call& call) {
    stream_for_range(call, stream, to, bytes).submit([to, staged = std::string(from, bytes)] {
      staged.copy(to, staged.size());
      return kCopyMilliseconds;
    });
  });
}

int hipMemcpyDtoHAsync(char* to, const char* from, std::size_t bytes, Stream* stream) {
  return serve(__func__, [&](Call& call) {
    stream_for_range(call, stream, from, bytes).submit([=] {
      std::memcpy(to, from, bytes);
      return kCopyMilliseconds;
    });
  });
}
}
}  // namespace stand_in
