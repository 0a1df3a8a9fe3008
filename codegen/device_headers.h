// The text of codegen/device, embedded at build time.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

namespace fpx {

// The named headers, in order, each after those that it includes, and none twice.
std::string join_device_headers(std::initializer_list<std::string_view> names);

}  // namespace fpx
