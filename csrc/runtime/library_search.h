// Finds the GPU vendors' libraries, wherever a wheel, conda or the system put them.
#pragma once

#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "csrc/runtime/shared_library.h"

namespace fpx {

struct LibraryNotFound : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct LibraryQuery {
  std::string_view stem;          // the file is stem.so, with or without a version after it
  const char* variable;           // names the file and ends the search. May be null
  std::filesystem::path nearest;  // searched first. May be empty
  std::string_view advice;        // for when there is none
};

// Where Python packages keep such libraries. They come before the system's directories.
void set_package_directories(std::vector<std::filesystem::path> directories);

// The directory that the process loaded this library from. Empty if it has not.
std::filesystem::path loaded_directory(std::string_view stem);

std::optional<std::filesystem::path> find_in(const std::filesystem::path& directory,
                                             std::string_view stem);

SharedLibrary open_library(const LibraryQuery& query);

// The file that open_library would try, unless it would leave the search to the system's loader.
std::optional<std::filesystem::path> locate_library(const LibraryQuery& query);

}  // namespace fpx
