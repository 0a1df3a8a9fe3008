// The file that carries records from one cache to another:
//
//   "fpxa" version count record...
//
// It holds no file names and is not compressed, so it can neither point outside a cache nor
// unpack to more than its size.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "csrc/cache/record.h"

namespace fpx {

std::string archive_header(std::size_t count);

// Passes on each record once it is found sound. Throws std::runtime_error at the first fault.
void read_archive(Input input, const std::function<void(const Record&)>& take);

}  // namespace fpx
