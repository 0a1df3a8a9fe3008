// The cache's directory: where it is, and which of its files are ours. Each record is one file,
// KEY.fpxk or KEY.fpxn, whose time of modification is its last use. There is no index and no lock.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "csrc/cache/record.h"

namespace fpx {

// FPX_CACHE_DIR, or else under XDG_CACHE_HOME or HOME. Empty if none of them is set.
std::filesystem::path cache_directory();

// Throws std::runtime_error if it is empty.
std::filesystem::path required_cache_directory();

struct CacheFile {
  std::filesystem::path path;
  RecordKind kind;
  std::string key;
  bool is_temporary = false;
  std::uint64_t bytes = 0;
  double last_used = 0;  // in seconds since 1970
};

// Where such a record is, or would be.
CacheFile cache_file(RecordKind kind, const std::string& key);

// Only files with a name that we give, in the order of their names. It enters no folder.
std::vector<CacheFile> cache_files();

Reading read_file(const CacheFile& file, Extent extent);

// Readers see all of it or none. Returns its size. Throws std::runtime_error.
std::uint64_t write_file(const Record& record);

// It is no fault if another process was first. Throws std::runtime_error.
void remove_file(const CacheFile& file);

}  // namespace fpx
