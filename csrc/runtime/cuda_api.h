// The parts of CUDA's driver interface that are used. It is opened at run time, so building needs
// no toolkit.
#pragma once

#include <array>
#include <cstdint>

#include "csrc/runtime/driver.h"
#include "csrc/runtime/shared_library.h"

namespace fpx {

struct CudaLaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct CudaLaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Stream stream;
  const CudaLaunchAttribute* attributes;
  unsigned attribute_count;
};

struct alignas(64) CudaTensorMap {
  std::array<std::uint64_t, 16> opaque;
};

struct CudaApi {
  using Address = unsigned long long;
  using Context = struct OpaqueContext*;
  using Module = struct OpaqueModule*;

  static constexpr int kCapabilityMajor = 75;
  static constexpr int kCapabilityMinor = 76;
  static constexpr int kComputeUnits = 16;
  static constexpr int kNotReady = 600;
  static constexpr int kMapOfBytes = 0;
  static constexpr int kSwizzle128 = 3;
  static constexpr int kPromoteTo128 = 2;
  static constexpr int kMaxDynamicSharedBytes = 8;
  static constexpr int kProgrammaticStreamSerialization = 6;

  SharedLibrary library;

  int (*error_string)(int, const char**) = library["cuGetErrorString"];
  int (*initialize)(unsigned) = library["cuInit"];
  int (*get_device)(int*, int) = library["cuDeviceGet"];
  int (*get_attribute)(int*, int, int) = library["cuDeviceGetAttribute"];
  int (*retain_primary_context)(Context*, int) = library["cuDevicePrimaryCtxRetain"];
  int (*current_context)(Context*) = library["cuCtxGetCurrent"];
  int (*push_context)(Context) = library["cuCtxPushCurrent_v2"];
  int (*pop_context)(Context*) = library["cuCtxPopCurrent_v2"];
  int (*is_capturing)(Stream, int*) = library["cuStreamIsCapturing"];
  int (*load_module)(Module*, const void*) = library["cuModuleLoadData"];
  int (*get_function)(Function*, Module, const char*) = library["cuModuleGetFunction"];
  int (*set_function_attribute)(Function, int, int) = library["cuFuncSetAttribute"];
  int (*launch)(const CudaLaunchConfig*, Function, void**, void**) = library["cuLaunchKernelEx"];
  int (*encode_map)(CudaTensorMap*, int, std::uint32_t, void*, const std::uint64_t*,
                    const std::uint64_t*, const std::uint32_t*, const std::uint32_t*, int, int, int,
                    int) = library["cuTensorMapEncodeTiled"];

  int (*get_version)(int*) = library["cuDriverGetVersion"];
  int (*count_devices)(int*) = library["cuDeviceGetCount"];
  int (*get_name)(char*, int, int) = library["cuDeviceGetName"];
  int (*allocate)(Address*, std::size_t) = library["cuMemAlloc_v2"];
  int (*free)(Address) = library["cuMemFree_v2"];
  int (*upload)(Address, const void*, std::size_t, Stream) = library["cuMemcpyHtoDAsync_v2"];
  int (*download)(void*, Address, std::size_t, Stream) = library["cuMemcpyDtoHAsync_v2"];
  int (*copy)(Address, Address, std::size_t, Stream) = library["cuMemcpyDtoDAsync_v2"];
  int (*fill)(Address, unsigned char, std::size_t, Stream) = library["cuMemsetD8Async"];
  int (*synchronize)(Stream) = library["cuStreamSynchronize"];
  int (*create_event)(Event*, unsigned) = library["cuEventCreate"];
  int (*destroy_event)(Event) = library["cuEventDestroy_v2"];
  int (*record_event)(Event, Stream) = library["cuEventRecord"];
  int (*query_event)(Event) = library["cuEventQuery"];
  int (*elapsed_time)(float*, Event, Event) = library["cuEventElapsedTime"];
};

}  // namespace fpx
