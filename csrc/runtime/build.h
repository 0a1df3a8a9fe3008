// From a source to its binary, through the cache.
#pragma once

#include <string>
#include <string_view>

#include "codegen/emitter.h"
#include "csrc/cache/record.h"

namespace fpx {

struct BuiltKernel {
  std::string key;
  Record entry;
  bool was_cached = false;
  std::string write_error;  // why it is in memory only, if it is
};

BuiltKernel build(const KernelSource& source);

// The steps of a build, for when another process compiles.
bool is_cached(const KernelSource& source);
BuiltKernel keep(const KernelSource& source, const std::string& recipe, std::string binary,
                 double compile_seconds);

// For write_note.
Record subject_of_note(const KernelSource& source, std::string_view device);

// The kernel's name and properties, on one line.
std::string describe(const KernelSource& source);

}  // namespace fpx
