// Makes a generated kernel a host library, without a change to its text. The build defines
// KERNEL_FILE and KERNEL_NAME. The host compiler ignores most of HIP's attributes.
#pragma once

#include "builtins.h"
#include "entry.h"

// These would be errors, not ignored.
#define amdgpu_flat_work_group_size(...)
#define amdgpu_waves_per_eu(...)

// An empty asm statement only steers the optimiser, and the host lacks AMD's constraints.
#define LANES_REQUIRE_EMPTY(...) \
  static_assert(#__VA_ARGS__[1] == '"', "the emulator cannot run assembly")
#define asm(...) LANES_REQUIRE_EMPTY(__VA_ARGS__)
#define volatile(...) \
  ("");               \
  LANES_REQUIRE_EMPTY(__VA_ARGS__)

// A function that names one of LLVM's intrinsics is defined by the emulator.
#define __asm(name)

// The host's own would end the process.
#define __builtin_trap lanes::trap

#include KERNEL_FILE

// The linker defines these.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], _end[];

namespace lanes {

// The arguments are the launcher's, and lie in no buffer of the kernel's.
template <class Arguments>
[[clang::no_sanitize("kernel-address")]] void call(void (*kernel)(Arguments), const void* bytes) {
  kernel(*static_cast<const Arguments*>(bytes));
}

}  // namespace lanes

extern "C" [[gnu::visibility("default")]] const lanes::Entry emulator_entry{
    [](const void* arguments) { lanes::call(KERNEL_NAME, arguments); }, __ehdr_start, _end};
