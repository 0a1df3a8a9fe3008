// Checks every load and store. The kernel is compiled with a sanitizer's instrumentation but
// without its runtime, so the calls that the compiler puts before each access arrive here.
#include <cstring>

#include "builtins.h"
#include "machine.h"

namespace fpx {
// The kernels' dynamic LDS. It is longer than any GPU's, so that an overrun is named as such.
alignas(256) unsigned char fpx_shared[1024 * lanes::kKiB];
}  // namespace fpx

namespace lanes {
namespace {

constexpr std::size_t kWidestAccess = 16;

bool contains(const void* begin, std::size_t bytes, const char* address) {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(begin) <
         bytes;
}

const char* verb(bool writes) { return writes ? "write" : "read"; }

void require_inside_lds(unsigned offset, unsigned bytes, bool writes) {
  if (offset + bytes > machine->launch.shared_bytes) {
    fault("out of bounds: a ", verb(writes), " of ", bytes, " bytes at ", offset,
          " in LDS, which has ", machine->launch.shared_bytes);
  }
  if (offset % bytes != 0) {
    fault("misaligned: a ", verb(writes), " of ", bytes, " bytes at ", offset, " in LDS");
  }
}

void access_lds(unsigned offset, unsigned bytes, bool writes) {
  require_inside_lds(offset, bytes, writes);
  for (unsigned byte = offset; byte < offset + bytes; ++byte) {
    writes ? machine->lds.write(byte, running->now) : machine->lds.read(byte, running->now);
  }
  running->has_unreleased_lds = true;
  machine->conflicts.record(call_chain(), {bytes, writes}, running->now.thread, offset,
                            running->progress());
}

const Buffer& nearest_buffer(const char* address) {
  const std::span buffers(machine->launch.buffers, machine->launch.buffer_count);
  if (buffers.empty()) fault("out of bounds: the launch has no global memory");
  return *std::ranges::min_element(buffers, {}, [&](const Buffer& buffer) {
    const char* const last = buffer.begin + buffer.bytes - 1;
    return std::max<std::ptrdiff_t>({buffer.begin - address, address - last, 0});
  });
}

void access_global(const char* address, std::size_t bytes, bool writes) {
  const Buffer& buffer = nearest_buffer(address);
  const std::ptrdiff_t offset = address - buffer.begin;
  if (offset < 0 || offset + bytes > buffer.bytes) {
    fault("out of bounds: a ", verb(writes), " of ", bytes, " bytes at ", offset, " in ",
          buffer.name, ", which has ", buffer.bytes);
  }
  if (reinterpret_cast<std::uintptr_t>(address) % bytes != 0) {
    fault("misaligned: a ", verb(writes), " of ", bytes, " bytes at ", offset, " in ", buffer.name);
  }
  if (writes && !buffer.writable) fault("a write to ", buffer.name, ", which is an input");
}

[[gnu::noinline]] void access_memory(const char* address, std::size_t bytes, bool writes) {
  const Entry& entry = *machine->launch.entry;
  if (!writes && contains(entry.image_begin, entry.image_end - entry.image_begin, address)) return;
  // The GPU moves a larger object in the widest pieces that divide it.
  const std::size_t piece = std::min(bytes & -bytes, kWidestAccess);
  for (const char* at = address; at < address + bytes; at += piece) {
    if (contains(fpx::fpx_shared, sizeof fpx::fpx_shared, at)) {
      access_lds(at - reinterpret_cast<const char*>(fpx::fpx_shared), piece, writes);
    } else {
      access_global(at, piece, writes);
    }
  }
}

// A lane's stack stands for its registers.
void access(const void* pointer, std::size_t bytes, bool writes) {
  const char* const address = static_cast<const char*>(pointer);
  if (!contains(running->stack, kStackBytes, address)) access_memory(address, bytes, writes);
}

}  // namespace

extern "C" {

#define LANES_DEFINE_HOOKS(bytes)                                                           \
  void __asan_load##bytes##_noabort(const void* address) { access(address, bytes, false); } \
  void __asan_store##bytes##_noabort(const void* address) { access(address, bytes, true); }
LANES_DEFINE_HOOKS(1)
LANES_DEFINE_HOOKS(2)
LANES_DEFINE_HOOKS(4)
LANES_DEFINE_HOOKS(8)
LANES_DEFINE_HOOKS(16)

void __asan_loadN_noabort(const void* address, std::size_t bytes) { access(address, bytes, false); }
void __asan_storeN_noabort(const void* address, std::size_t bytes) { access(address, bytes, true); }
void __asan_handle_no_return() {}

void* __asan_memcpy(void* to, const void* from, std::size_t bytes) {
  access(from, bytes, false);
  access(to, bytes, true);
  return std::memmove(to, from, bytes);
}

void* __asan_memset(void* to, int value, std::size_t bytes) {
  access(to, bytes, true);
  return std::memset(to, value, bytes);
}

void __ubsan_handle_out_of_bounds(void*, std::uintptr_t) { fault("out of bounds: an array index"); }

void __ubsan_handle_shift_out_of_bounds(void*, std::uintptr_t, std::uintptr_t) {
  fault("a shift by a negative count, or by the width of its type or more");
}
}

}  // namespace lanes

using namespace lanes;

namespace fpx {

// The kernels declare this intrinsic themselves.
void global_load_lds(__attribute__((address_space(1))) const void* global,
                     __attribute__((address_space(3))) void* lds, int width, int offset, int) {
  const unsigned bytes = width;
  require(bytes == 4 ? kMfma : kWideLdsLoads, "a direct load of that width");
  // The address in LDS is a scalar, and the offset counts for both.
  const auto base = static_cast<int>(reinterpret_cast<std::uintptr_t>(lds) -
                                     reinterpret_cast<std::uintptr_t>(fpx::fpx_shared));
  if (base < 0 || base != __builtin_amdgcn_readfirstlane(base)) {
    fault("a direct load whose address in LDS is negative, or differs between lanes");
  }
  const Copy copy{reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(global)) + offset,
                  base + offset + running->now.thread % machine->processor.lanes * bytes, bytes};
  access_global(copy.from, bytes, false);
  require_inside_lds(copy.to, bytes, true);
  for (unsigned i = 0; i < bytes; ++i) machine->lds.start_write(copy.to + i, running->now);
  running->copies.push_back(copy);
}

}  // namespace fpx

// In CDNA's encoding. Loads to registers are not counted, so copies land as late as they could.
void __builtin_amdgcn_s_waitcnt(int counts) {
  require(kMfma, "this encoding of s_waitcnt");
  const std::size_t loads_left = (counts & 0xF) | (counts >> 14 & 3) << 4;
  for (std::deque<Copy>& copies = running->copies; copies.size() > loads_left; copies.pop_front()) {
    const Copy& copy = copies.front();
    std::memcpy(fpx::fpx_shared + copy.to, copy.from, copy.bytes);
    for (unsigned i = 0; i < copy.bytes; ++i) machine->lds.finish_write(copy.to + i, running->now);
  }
  if ((counts >> 8 & 0xF) == 0) running->has_unreleased_lds = false;
}
