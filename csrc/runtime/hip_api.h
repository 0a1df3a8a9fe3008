// The parts of the HIP runtime's C interface that are used. It is opened at run time, so building
// needs no ROCm.
#pragma once

#include <array>

#include "csrc/runtime/driver.h"
#include "csrc/runtime/shared_library.h"

namespace fpx {

// hipDeviceProp_t as of ROCm 6.0, which the R0600 symbol keeps.
struct alignas(8) HipDeviceProperties {
  std::array<char, 256> name;
  std::array<char, 904> between;
  std::array<char, 256> gcn_arch_name;
  std::array<char, 56> after;
};

struct HipApi {
  using Module = struct OpaqueModule*;

  static constexpr int kNotReady = 600;

  SharedLibrary library;

  const char* (*error_string)(int) = library["hipGetErrorString"];
  int (*take_last_error)() = library["hipGetLastError"];
  int (*get_device)(int*) = library["hipGetDevice"];
  int (*set_device)(int) = library["hipSetDevice"];
  int (*get_properties)(HipDeviceProperties*, int) = library["hipGetDevicePropertiesR0600"];
  int (*is_capturing)(Stream, int*) = library["hipStreamIsCapturing"];
  int (*load_module)(Module*, const void*) = library["hipModuleLoadData"];
  int (*get_function)(Function*, Module, const char*) = library["hipModuleGetFunction"];
  int (*launch)(Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                Stream, void**, void**) = library["hipModuleLaunchKernel"];

  int (*get_version)(int*) = library["hipRuntimeGetVersion"];
  int (*count_devices)(int*) = library["hipGetDeviceCount"];
  int (*allocate)(void**, std::size_t) = library["hipMalloc"];
  int (*free)(void*) = library["hipFree"];
  int (*upload)(void*, const void*, std::size_t, Stream) = library["hipMemcpyHtoDAsync"];
  int (*download)(void*, void*, std::size_t, Stream) = library["hipMemcpyDtoHAsync"];
  int (*copy)(void*, void*, std::size_t, Stream) = library["hipMemcpyDtoDAsync"];
  int (*fill)(void*, unsigned char, std::size_t, Stream) = library["hipMemsetD8Async"];
  int (*synchronize)(Stream) = library["hipStreamSynchronize"];
  int (*create_event)(Event*) = library["hipEventCreate"];
  int (*destroy_event)(Event) = library["hipEventDestroy"];
  int (*record_event)(Event, Stream) = library["hipEventRecord"];
  int (*query_event)(Event) = library["hipEventQuery"];
  int (*elapsed_time)(float*, Event, Event) = library["hipEventElapsedTime"];
};

}  // namespace fpx
