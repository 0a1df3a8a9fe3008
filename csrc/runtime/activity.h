// Counts what this process has done to get its kernels ready, and the time that it took.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

namespace fpx {

using Activity = std::map<std::string, std::pair<std::int64_t, double>>;  // a count and seconds

void add_activity(std::string_view name, std::int64_t count, double seconds);
Activity activity();

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  void count_as(std::string_view name) const { add_activity(name, 1, seconds()); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace fpx
