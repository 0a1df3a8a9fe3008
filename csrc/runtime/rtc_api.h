// The C interface that hipRTC and NVRTC have in common.
#pragma once

#include <cstddef>
#include <string>

#include "csrc/runtime/shared_library.h"

namespace fpx {

struct RtcApi {
  using Program = struct OpaqueProgram*;
  static constexpr int kInvalidOption = 5;

  SharedLibrary library;
  std::string prefix;  // hiprtc or nvrtc
  std::string binary;  // Code or CUBIN

  const char* (*error_string)(int) = library[prefix + "GetErrorString"];
  int (*create)(Program*, const char*, const char*, int, const char* const*,
                const char* const*) = library[prefix + "CreateProgram"];
  int (*destroy)(Program*) = library[prefix + "DestroyProgram"];
  int (*compile)(Program, int, const char* const*) = library[prefix + "CompileProgram"];
  int (*log_size)(Program, std::size_t*) = library[prefix + "GetProgramLogSize"];
  int (*log)(Program, char*) = library[prefix + "GetProgramLog"];
  int (*binary_size)(Program, std::size_t*) = library[prefix + "Get" + binary + "Size"];
  int (*get_binary)(Program, char*) = library[prefix + "Get" + binary];
};

}  // namespace fpx
