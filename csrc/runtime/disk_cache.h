// The directory of compiled kernels: one file for each, named by its key. Beside them lie notes of
// one line, on what this machine's GPUs were found to do with them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "csrc/runtime/cache_entry.h"

namespace fpx {

// FPX_CACHE_DIR, or else under XDG_CACHE_HOME or HOME. Empty if none of them is set.
std::filesystem::path cache_directory();

std::vector<std::string> cached_keys();

// A damaged entry is a miss, with a warning.
std::optional<CacheEntry> read_entry(const std::string& key);

// Readers see all of it or none. Throws std::runtime_error.
void write_entry(const std::string& key, const CacheEntry& entry);

// Empty if there is none.
std::string read_note(const std::string& key);
void write_note(const std::string& key, std::string_view text);

}  // namespace fpx
