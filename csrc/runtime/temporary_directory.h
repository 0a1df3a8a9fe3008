// comgr passes files between its steps, and fails with no message where it cannot.
#pragma once

#include <optional>
#include <string>

namespace fpx {

// While it lives, the temporary directory is one that can be written to and has room. Hold
// lock_compilers() for that time. Throws std::runtime_error if there is no such directory.
class UsableTemporaryDirectory {
 public:
  UsableTemporaryDirectory();
  UsableTemporaryDirectory(const UsableTemporaryDirectory&) = delete;
  UsableTemporaryDirectory& operator=(const UsableTemporaryDirectory&) = delete;
  ~UsableTemporaryDirectory();

 private:
  bool has_changed_ = false;
  std::optional<std::string> users_value_;
};

}  // namespace fpx
