#include "csrc/runtime/cache_entry.h"

#include <fmt/format.h>

#include <bit>
#include <cstdint>
#include <cstring>

namespace fpx {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagicAndVersion{"fpxk\1\0\0\0", 8};
constexpr std::size_t kKeyDigits = 16;

// FNV-1a.
std::uint64_t hash(std::string_view bytes, std::uint64_t state = 0xCBF29CE484222325U) {
  for (const unsigned char byte : bytes) state = (state ^ byte) * 0x100000001B3U;
  return state;
}

void put(std::string& out, std::uint64_t value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void put(std::string& out, std::string_view text) {
  put(out, text.size());
  out.append(text);
}

bool take(std::string_view& in, std::uint64_t& value) {
  if (in.size() < sizeof value) return false;
  std::memcpy(&value, in.data(), sizeof value);
  in.remove_prefix(sizeof value);
  return true;
}

bool take(std::string_view& in, std::string& text) {
  std::uint64_t size = 0;
  if (!take(in, size) || size > in.size()) return false;
  text = in.substr(0, size);
  in.remove_prefix(size);
  return true;
}

}  // namespace

std::string cache_key(std::string_view recipe, std::string_view source) {
  // With the version in it, two releases that share a directory never replace each other's files.
  return fmt::format("{:0{}x}", hash(source, hash(recipe, hash(kMagicAndVersion))), kKeyDigits);
}

bool is_cache_key(std::string_view text) {
  return text.size() == kKeyDigits &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string serialize(const CacheEntry& entry) {
  std::string body;
  put(body, entry.properties.size());
  for (const auto& [name, value] : entry.properties) {
    put(body, name);
    put(body, value);
  }
  put(body, entry.recipe);
  put(body, entry.source);
  put(body, entry.binary);

  std::string bytes(kMagicAndVersion);
  put(bytes, hash(body));
  return bytes + body;
}

std::optional<CacheEntry> deserialize(std::string_view bytes) {
  if (!bytes.starts_with(kMagicAndVersion)) return std::nullopt;
  bytes.remove_prefix(kMagicAndVersion.size());
  std::uint64_t checksum = 0;
  std::uint64_t count = 0;
  if (!take(bytes, checksum) || checksum != hash(bytes) || !take(bytes, count)) return std::nullopt;

  CacheEntry entry;
  for (std::uint64_t i = 0; i < count; ++i) {
    auto& [name, value] = entry.properties.emplace_back();
    if (!take(bytes, name) || !take(bytes, value)) return std::nullopt;
  }
  if (!take(bytes, entry.recipe) || !take(bytes, entry.source) || !take(bytes, entry.binary)) {
    return std::nullopt;
  }
  return entry;
}

}  // namespace fpx
