#include "csrc/runtime/disk_cache.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <system_error>

#include "csrc/runtime/environment.h"
#include "csrc/runtime/log.h"

namespace fpx {
namespace {

namespace fs = std::filesystem;

constexpr const char* kExtension = ".fpxk";

fs::path entry_path(const std::string& key) { return cache_directory() / (key + kExtension); }

fs::path note_path(const std::string& key) { return cache_directory() / (key + ".fpxn"); }

[[noreturn]] void fail_to_write(int error) {
  throw std::system_error(error, std::generic_category(),
                          "cannot write to " + cache_directory().string());
}

// Returns the error, or 0.
int write_and_close(int file, std::string_view bytes) {
  int error = 0;
  while (!bytes.empty() && error == 0) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno != EINTR) {
      error = errno;
    }
  }
  return close(file) != 0 && error == 0 ? errno : error;
}

void write_atomically(const fs::path& path, std::string_view bytes) {
  const fs::path directory = cache_directory();
  if (directory.empty()) throw std::runtime_error("neither FPX_CACHE_DIR nor HOME is set");
  std::error_code failure;
  // It holds executable code.
  if (fs::create_directories(directory, failure)) fs::permissions(directory, fs::perms::owner_all);
  if (failure) fail_to_write(failure.value());

  std::string temporary = path.string() + ".XXXXXX";
  const int file = mkstemp(temporary.data());
  if (file < 0) fail_to_write(errno);
  int error = write_and_close(file, bytes);
  if (error == 0 && rename(temporary.c_str(), path.c_str()) != 0) error = errno;
  if (error != 0) {
    unlink(temporary.c_str());
    fail_to_write(error);
  }
}

}  // namespace

fs::path cache_directory() {
  if (fs::path chosen = environment("FPX_CACHE_DIR"); !chosen.empty()) return chosen;
  const fs::path xdg = environment("XDG_CACHE_HOME");
  const fs::path home = environment("HOME");
  if (!xdg.is_absolute() && home.empty()) return {};
  return (xdg.is_absolute() ? xdg : home / ".cache") / "torch-fpx-backend";
}

std::vector<std::string> cached_keys() {
  std::vector<std::string> keys;
  if (!fs::exists(cache_directory())) return keys;
  for (const fs::directory_entry& file : fs::directory_iterator(cache_directory())) {
    const std::string key = file.path().stem().string();
    if (file.path().extension() == kExtension && is_cache_key(key)) keys.push_back(key);
  }
  std::ranges::sort(keys);
  return keys;
}

std::optional<CacheEntry> read_entry(const std::string& key) {
  if (cache_directory().empty() || !is_cache_key(key)) return std::nullopt;
  const std::ifstream file(entry_path(key), std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream bytes;
  bytes << file.rdbuf();
  auto entry = deserialize(bytes.view());
  if (!entry) {
    log(LogLevel::warning, fmt::format("ignoring the damaged file {}", entry_path(key).string()));
  }
  return entry;
}

void write_entry(const std::string& key, const CacheEntry& entry) {
  write_atomically(entry_path(key), serialize(entry));
}

std::string read_note(const std::string& key) {
  if (cache_directory().empty()) return {};
  std::ifstream file(note_path(key));
  std::string line;
  // A note that was cut short has no end of line, and text from a file must not steer a terminal.
  const bool whole = std::getline(file, line) && !file.eof();
  return whole && std::ranges::all_of(line, [](char c) { return c >= ' ' && c <= '~'; }) ? line
                                                                                         : "";
}

void write_note(const std::string& key, std::string_view text) {
  write_atomically(note_path(key), fmt::format("{}\n", text));
}

}  // namespace fpx
