// Messages for the user. The Python package passes them on to `logging`.
#pragma once

#include <cstdint>
#include <string_view>

namespace fpx {

// `progress` is shown by default, like a progress bar.
enum class LogLevel : std::uint8_t { debug = 10, info = 20, progress = 25, warning = 30 };

using LogSink = void (*)(LogLevel, std::string_view);

void set_log_sink(LogSink sink);

// The sink may wait for Python's lock, so call this with none of ours held.
void log(LogLevel level, std::string_view message);

// Safe under any lock. The message goes out before the next one, and only once in a process.
void log_once_later(LogLevel level, std::string_view message);

// True only the first time that the process asks about this event.
bool is_first_time(std::string_view event);

}  // namespace fpx
