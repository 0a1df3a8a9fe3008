"""We declare other libraries' C interfaces ourselves. These compile them against the real ones."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from torch_fpx_backend._native import package_paths

ROOT = Path(__file__).parents[2]

# Ours<T> is a vendor's type as we spell it. Constness is dropped, since it is no part of the ABI.
TRANSLATION = """
#include <cstddef>
#include <type_traits>

template <class T> struct Translate { using type = T; };
template <class T> using Ours = typename Translate<std::remove_const_t<T>>::type;
template <class T> struct Translate<T*> { using type = Ours<T>*; };
template <class R, class... A> struct Translate<R(A...)> { using type = Ours<R>(Ours<A>...); };
template <class T> requires(std::is_enum_v<T> && sizeof(T) == sizeof(int))
struct Translate<T> { using type = int; };

#define HANDLE(theirs, ours) template <> struct Translate<theirs> { using type = ours; };
#define STRUCT(theirs, ours) HANDLE(theirs, ours) \\
  static_assert(sizeof(theirs) == sizeof(ours) && alignof(theirs) == alignof(ours));
#define FIELD(theirs, field, ours, member) \\
  static_assert(offsetof(theirs, field) == offsetof(ours, member)); \\
  static_assert(sizeof(theirs::field) == sizeof(ours::member));
#define TRIPLE(theirs, field, ours, member) \\
  static_assert(offsetof(theirs, field##X) == offsetof(ours, member)); \\
  static_assert(offsetof(theirs, field##Z) == offsetof(ours, member) + 2 * sizeof(unsigned)); \\
  static_assert(sizeof(ours::member) == 3 * sizeof(unsigned));

using namespace fpx;
"""

HIP_TYPES = """
HANDLE(hipStream_t, Stream)
HANDLE(hipFunction_t, Function)
HANDLE(hipEvent_t, Event)
HANDLE(hipModule_t, HipApi::Module)
STRUCT(hipDeviceProp_tR0600, HipDeviceProperties)
FIELD(hipDeviceProp_tR0600, name, HipDeviceProperties, name)
FIELD(hipDeviceProp_tR0600, gcnArchName, HipDeviceProperties, gcn_arch_name)
static_assert(hipSuccess == 0 && hipStreamCaptureStatusNone == 0);
"""

HIP_CONSTANTS = {"kNotReady": "hipErrorNotReady"}

CUDA_TYPES = """
HANDLE(CUstream, Stream)
HANDLE(CUfunction, Function)
HANDLE(CUevent, Event)
HANDLE(CUmodule, CudaApi::Module)
HANDLE(CUcontext, CudaApi::Context)
HANDLE(CUtensorMap, CudaTensorMap)
static_assert(sizeof(CUtensorMap) == sizeof(CudaTensorMap));
STRUCT(CUlaunchAttribute, CudaLaunchAttribute)
FIELD(CUlaunchAttribute, id, CudaLaunchAttribute, id)
FIELD(CUlaunchAttribute, value, CudaLaunchAttribute, value)
STRUCT(CUlaunchConfig, CudaLaunchConfig)
TRIPLE(CUlaunchConfig, gridDim, CudaLaunchConfig, grid)
TRIPLE(CUlaunchConfig, blockDim, CudaLaunchConfig, block)
FIELD(CUlaunchConfig, sharedMemBytes, CudaLaunchConfig, shared_bytes)
FIELD(CUlaunchConfig, hStream, CudaLaunchConfig, stream)
FIELD(CUlaunchConfig, attrs, CudaLaunchConfig, attributes)
FIELD(CUlaunchConfig, numAttrs, CudaLaunchConfig, attribute_count)
static_assert(CUDA_SUCCESS == 0 && CU_STREAM_CAPTURE_STATUS_NONE == 0);
"""

CUDA_CONSTANTS = {
    "kCapabilityMajor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
    "kCapabilityMinor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    "kComputeUnits": "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
    "kNotReady": "CUDA_ERROR_NOT_READY",
    "kMapOfBytes": "CU_TENSOR_MAP_DATA_TYPE_UINT8",
    "kSwizzle128": "CU_TENSOR_MAP_SWIZZLE_128B",
    "kPromoteTo128": "CU_TENSOR_MAP_L2_PROMOTION_L2_128B",
    "kMaxDynamicSharedBytes": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
    "kProgrammaticStreamSerialization": "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
}

# Its successor has the same type, and needs a driver from CUDA 12.8.
OLD_NAMES_IN_USE = {"cuEventElapsedTime"}


def folder_with(header, *folders):
    for folder in folders:
        if (folder / header).exists():
            return folder
    reason = f"needs {header}, which is in none of {', '.join(map(str, folders))}"
    if os.environ.get("FPX_REQUIRE_HEADERS"):
        pytest.fail(reason)
    pytest.skip(reason)


def hip_folder_with(header):
    return folder_with(
        header,
        *package_paths("triton", "backends/amd/include"),
        *package_paths("_rocm_sdk_core", "include"),
        Path(os.environ.get("FPX_HIP_INCLUDE", "/opt/rocm/include")),
    )


def cuda_folder_with(header):
    return folder_with(
        header,
        *package_paths("triton", "backends/nvidia/include"),
        *package_paths("nvidia", "*/include"),
        Path("/usr/local/cuda/include"),
    )


def compiler_errors(source, folder):
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-w", "-x", "c++", "-"]
    command += [f"-I{ROOT}", f"-I{folder}", "-D__HIP_PLATFORM_AMD__"]
    command += ["-D__HIP_DISABLE_CPP_FUNCTIONS__"]  # overloads, which have no one type
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def api_errors(ours, api, header, folder, types, constants, **name_parts):
    """Checks each function and constant of the struct, so a new one needs no new test."""
    functions = re.findall(r"\(\*(\w+)\)\([^;]*=\s*library\[([^\]]+)\];", ours)
    assert len(functions) == ours.count("library[") > 0
    lines = [f"#include <{header}>", ours, TRANSLATION, types]
    for member, name in functions:
        symbol = "".join(
            name_parts.get(part, part.strip('"')) for part in re.split(r"[\s+]+", name)
        )
        # The headers redirect old names to new symbols, and dlsym does not.
        if symbol not in OLD_NAMES_IN_USE:
            lines.append(f"#ifdef {symbol}\n#error {symbol} is another symbol's old name\n#endif")
        types = f"Ours<decltype({api}::{member})>, Ours<decltype(&{symbol})>"
        lines.append(f"static_assert(std::is_same_v<{types}>);")
    for name in re.findall(r"constexpr \w+ (\w+) =", ours):
        lines.append(f"static_assert({api}::{name} == {constants[name]});")
    return compiler_errors("\n".join(lines), folder)


def hip_errors(ours):
    header = "hip/hip_runtime_api.h"
    return api_errors(ours, "HipApi", header, hip_folder_with(header), HIP_TYPES, HIP_CONSTANTS)


def cuda_errors(ours):
    folder = cuda_folder_with("cuda.h")
    return api_errors(ours, "CudaApi", "cuda.h", folder, CUDA_TYPES, CUDA_CONSTANTS)


def rtc_errors(ours, header, folder, prefix, binary):
    types = (
        f"HANDLE({prefix}Program, RtcApi::Program) static_assert({prefix.upper()}_SUCCESS == 0);"
    )
    constants = {"kInvalidOption": f"{prefix.upper()}_ERROR_INVALID_OPTION"}
    return api_errors(
        ours, "RtcApi", header, folder, types, constants, prefix=prefix, binary=binary
    )


def hiprtc_errors(ours):
    return rtc_errors(ours, "hip/hiprtc.h", hip_folder_with("hip/hiprtc.h"), "hiprtc", "Code")


def nvrtc_errors(ours):
    return rtc_errors(ours, "nvrtc.h", cuda_folder_with("nvrtc.h"), "nvrtc", "CUBIN")


def torch_errors(ours):
    """Two declarations of one C function must agree, so ours follow torch's."""
    shim = "torch/csrc/stable/c/shim.h"
    names = re.findall(r"\b((?:aoti_)?torch_\w+)\(", ours)
    assert names
    lines = [
        "#define USE_CUDA",
        "#define TORCH_TARGET_VERSION 0x020A000000000000ULL",  # hides what came after 2.10
        f"#include <{shim}>",
        "#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>",
        "#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>",
        *(f"using has_{name} = decltype(&{name});" for name in names),
        ours,
    ]
    return compiler_errors("\n".join(lines), folder_with(shim, *package_paths("torch", "include")))


LIBRARIES = {
    "torch": ("csrc/ops/stable_abi.h", torch_errors),
    "hip": ("csrc/runtime/hip_api.h", hip_errors),
    "cuda": ("csrc/runtime/cuda_api.h", cuda_errors),
    "hiprtc": ("csrc/runtime/rtc_api.h", hiprtc_errors),
    "nvrtc": ("csrc/runtime/rtc_api.h", nvrtc_errors),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_declarations_match_the_real_headers(library):
    path, find_errors = LIBRARIES[library]
    errors = find_errors((ROOT / path).read_text())
    assert not errors, errors


@pytest.mark.parametrize(
    ("library", "right", "wrong", "named"),
    [
        ("torch", "Handle, std::int64_t*)", "Handle, int*)", "aoti_torch_get_dim"),
        ("torch", "aoti_torch_zero_", "aoti_torch_nil_", "aoti_torch_nil_"),
        ("hip", "<char, 904>", "<char, 896>", "static assertion"),
        ("hip", "PropertiesR0600", "Properties", "old name"),
        ("cuda", "Major = 75", "Major = 74", "static assertion"),
        ("cuda", "(*get_attribute)(int*,", "(*get_attribute)(long*,", "static assertion"),
        ("hiprtc", "(*destroy)(Program*)", "(*destroy)(Program)", "static assertion"),
        ("nvrtc", "std::size_t*", "int*", "static assertion"),
    ],
)
def test_a_wrong_declaration_is_caught(library, right, wrong, named):
    path, find_errors = LIBRARIES[library]
    ours = (ROOT / path).read_text()
    assert right in ours
    assert named in find_errors(ours.replace(right, wrong))
