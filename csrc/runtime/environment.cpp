#include "csrc/runtime/environment.h"

#include <fmt/format.h>

#include "csrc/runtime/log.h"

namespace fpx {

void report_setting(const char* name, std::string_view effect) {
  log_once_later(LogLevel::info, fmt::format("{}={} {}", name, environment(name), effect));
}

}  // namespace fpx
