// A library opened at run time.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fpx {

// It is never closed: GPU libraries do not survive that.
class SharedLibrary {
 public:
  // A name with no slash is left to the system's loader. Throws std::runtime_error.
  explicit SharedLibrary(const std::string& name);

  static std::optional<SharedLibrary> try_open(const std::string& name);
  static std::optional<SharedLibrary> if_loaded(const std::string& name);

  const std::filesystem::path& path() const { return path_; }

  // Differs between two builds of a library, and is the same for copies of one. It hashes.
  std::string identity() const;

  // The libraries that it is linked to, of those whose name starts with this.
  std::vector<SharedLibrary> dependencies(std::string_view prefix) const;

  // Converts to any pointer to function, so that a declaration states its type once.
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol operator[](const std::string& name) const;

 private:
  explicit SharedLibrary(void* handle);

  void* handle_;
  std::filesystem::path path_;
};

}  // namespace fpx
