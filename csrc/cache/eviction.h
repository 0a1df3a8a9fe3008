// Keeps the cache within its size.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "csrc/cache/directory.h"

namespace fpx {

// Bytes, from a text such as 500M or 1.5GiB. Throws std::invalid_argument.
std::uint64_t parse_size(std::string_view text);

// FPX_CACHE_MAX_SIZE, or else 1 GB. Zero means that there is none.
std::uint64_t size_limit();

// Whether it is a temporary file whose writer must have died.
bool is_abandoned(const CacheFile& file);

// The records that must go so that the rest take no more than `bytes`.
std::vector<CacheFile> least_recently_used(std::vector<CacheFile> files, std::uint64_t bytes);

// Call it after writing. A file that cannot be removed is left.
void evict_if_full(std::uint64_t written_bytes);

}  // namespace fpx
