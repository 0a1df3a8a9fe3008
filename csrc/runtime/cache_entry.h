// A compiled kernel, and its form on disk:
//
//   "fpxk" version:u32 checksum:u64 | count:u64 {name value}... recipe source binary
//
// Integers are little-endian, and each string has its length before it as a u64. The checksum
// covers all that follows the bar.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "codegen/emitter.h"

namespace fpx {

struct CacheEntry {
  Properties properties;
  std::string recipe;  // see Compiler::recipe
  std::string source;
  std::string binary;
};

// A hit is confirmed by comparing the recipe and the source, so the key need only be well spread.
std::string cache_key(std::string_view recipe, std::string_view source);
bool is_cache_key(std::string_view text);

std::string serialize(const CacheEntry& entry);

// Nothing if the bytes are damaged or of another version.
std::optional<CacheEntry> deserialize(std::string_view bytes);

}  // namespace fpx
