// Environment variables.
#pragma once

#include <cstdlib>
#include <string>

namespace fpx {

// A variable that is not set reads as empty.
inline std::string environment(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace fpx
