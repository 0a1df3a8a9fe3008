// From a source to its binary, through the disk cache.
#pragma once

#include <string>

#include "csrc/runtime/cache_entry.h"

namespace fpx {

struct BuiltKernel {
  std::string key;
  CacheEntry entry;
  bool was_cached = false;
  std::string write_error;  // why it is not in the cache now, if it is not
};

BuiltKernel build(const KernelSource& source);

// The kernel's name and properties, on one line.
std::string describe(const KernelSource& source);

}  // namespace fpx
