#include "csrc/runtime/log.h"

#include <atomic>

namespace fpx {
namespace {

std::atomic<LogSink> current_sink{nullptr};

}  // namespace

void set_log_sink(LogSink sink) { current_sink = sink; }

void log(LogLevel level, std::string_view message) {
  if (const LogSink sink = current_sink) sink(level, message);
}

}  // namespace fpx
