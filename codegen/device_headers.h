// The text of codegen/device, embedded at build time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fpx {

// The named headers, in order, each after those that it includes, and none twice.
std::string join_device_headers(const std::vector<std::string_view>& names);

}  // namespace fpx
