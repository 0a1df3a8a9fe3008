// Copies to shared memory on sm_80 and later, which name it by 32-bit addresses.
#pragma once

#include "codegen/device/arch/nvidia/nvidia.h"

namespace fpx {

// Copies 16 bytes. The offsets are immediates, or the compiler would keep each address in
// registers.
template <int kToOffset, int kFromOffset>
FPX_INLINE void cp_async(u32 to, const u8* from, bool condition) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %4, 0; @p cp.async.cg.shared.global [%0+%2], [%1+%3], 16;}" ::
          "r"(to),
      "l"(from), "n"(kToOffset), "n"(kFromOffset), "r"(u32{condition})
      : "memory");
}

template <class T>
FPX_INLINE T* shared_pointer(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

template <int kCount>
FPX_INLINE void load_shared(u32 address, u32* words) {
  const Words<kCount> loaded = *shared_pointer<const Words<kCount>>(address);
  FPX_UNROLL
  for (int i = 0; i < kCount; ++i) words[i] = loaded.word[i];
}

}  // namespace fpx
