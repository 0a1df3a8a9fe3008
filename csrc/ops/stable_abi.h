// The functions of libtorch's stable C interface that are used, as of torch 2.10. Declaring them
// here lets the package build with no torch installed. A test compares them with torch's headers.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

using AtenTensorHandle = struct AtenTensorOpaque*;
using StableListHandle = struct StableListOpaque*;
using StringHandle = struct StringOpaque*;
using TorchLibraryHandle = struct TorchLibraryOpaque*;
using StableIValue = std::uint64_t;
using AOTITorchError = std::int32_t;

std::int32_t aoti_torch_device_type_cpu();
std::int32_t aoti_torch_device_type_cuda();
std::int32_t aoti_torch_dtype_uint8();
std::int32_t aoti_torch_dtype_int8();
std::int32_t aoti_torch_dtype_int32();
std::int32_t aoti_torch_dtype_int64();
std::int32_t aoti_torch_dtype_float8_e4m3fn();
std::int32_t aoti_torch_dtype_float8_e4m3fnuz();
std::int32_t aoti_torch_dtype_float16();
std::int32_t aoti_torch_dtype_bfloat16();
std::int32_t aoti_torch_dtype_float32();
std::size_t aoti_torch_dtype_element_size(std::int32_t dtype);

AOTITorchError aoti_torch_get_data_ptr(AtenTensorHandle, void**);
AOTITorchError aoti_torch_get_dim(AtenTensorHandle, std::int64_t*);
AOTITorchError aoti_torch_get_sizes(AtenTensorHandle, std::int64_t**);
AOTITorchError aoti_torch_get_strides(AtenTensorHandle, std::int64_t**);
AOTITorchError aoti_torch_get_dtype(AtenTensorHandle, std::int32_t*);
AOTITorchError aoti_torch_get_device_type(AtenTensorHandle, std::int32_t*);
AOTITorchError aoti_torch_get_device_index(AtenTensorHandle, std::int32_t*);
AOTITorchError aoti_torch_is_contiguous(AtenTensorHandle, bool*);
AOTITorchError aoti_torch_delete_tensor_object(AtenTensorHandle);

AOTITorchError aoti_torch_empty_strided(std::int64_t rank, const std::int64_t* sizes,
                                        const std::int64_t* strides, std::int32_t dtype,
                                        std::int32_t device_type, std::int32_t device_index,
                                        AtenTensorHandle*);
AOTITorchError aoti_torch__reinterpret_tensor(AtenTensorHandle, std::int64_t rank,
                                              const std::int64_t* sizes,
                                              const std::int64_t* strides,
                                              std::int64_t further_offset, AtenTensorHandle*);
AOTITorchError aoti_torch_copy_(AtenTensorHandle to, AtenTensorHandle from,
                                std::int32_t non_blocking);
AOTITorchError aoti_torch_zero_(AtenTensorHandle);

AOTITorchError torch_string_c_str(StringHandle, const char**);
AOTITorchError torch_string_length(StringHandle, std::size_t*);
AOTITorchError torch_delete_string(StringHandle);

AOTITorchError torch_new_list_reserve_size(std::size_t, StableListHandle*);
AOTITorchError torch_list_size(StableListHandle, std::size_t*);
AOTITorchError torch_list_get_item(StableListHandle, std::size_t, StableIValue*);
AOTITorchError torch_list_push_back(StableListHandle, StableIValue);
AOTITorchError torch_delete_list(StableListHandle);

AOTITorchError torch_get_num_threads(std::uint32_t*);
AOTITorchError torch_parallel_for(std::int64_t begin, std::int64_t end, std::int64_t grain,
                                  void (*body)(std::int64_t, std::int64_t, void*), void* context);

AOTITorchError aoti_torch_library_init_impl(const char* name_space, const char* dispatch_key,
                                            const char* file, std::uint32_t line,
                                            TorchLibraryHandle*);
AOTITorchError torch_library_impl(TorchLibraryHandle, const char* name,
                                  void (*kernel)(StableIValue*, std::uint64_t, std::uint64_t),
                                  std::uint64_t torch_version);

AOTITorchError aoti_torch_cpu_addmm_out(AtenTensorHandle out, AtenTensorHandle bias,
                                        AtenTensorHandle, AtenTensorHandle, double beta,
                                        double alpha);
AOTITorchError torch_call_dispatcher(const char* name, const char* overload, StableIValue* stack,
                                     std::uint64_t torch_version);

// These are in libtorch_cuda or libtorch_hip, and are looked up at run time.
AOTITorchError aoti_torch_get_current_cuda_stream(std::int32_t device_index, void**);
AOTITorchError aoti_torch_cuda_mm_out(AtenTensorHandle out, AtenTensorHandle, AtenTensorHandle);
AOTITorchError aoti_torch_cuda_addmm_out(AtenTensorHandle out, AtenTensorHandle bias,
                                         AtenTensorHandle, AtenTensorHandle, double beta,
                                         double alpha);
AOTITorchError aoti_torch_cuda__int_mm_out(AtenTensorHandle out, AtenTensorHandle,
                                           AtenTensorHandle);
AOTITorchError aoti_torch_cuda__scaled_mm_out(AtenTensorHandle out, AtenTensorHandle,
                                              AtenTensorHandle, AtenTensorHandle left_scales,
                                              AtenTensorHandle right_scales, AtenTensorHandle* bias,
                                              AtenTensorHandle* out_scale, std::int32_t* out_dtype,
                                              std::int32_t use_fast_accum);

}  // extern "C"

namespace fpx::ops {

// The version of the stack's conventions.
constexpr std::uint64_t kTorch210 = std::uint64_t{2} << 56 | std::uint64_t{10} << 48;

}  // namespace fpx::ops
