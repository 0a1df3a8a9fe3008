// Reads and writes the cache's integers and strings. An integer is a little-endian u32, and a
// string has its length before it.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace fpx {

static_assert(std::endian::native == std::endian::little);

inline void put_integer(std::string& out, std::size_t value) {
  const auto narrow = static_cast<std::uint32_t>(value);
  out.append(reinterpret_cast<const char*>(&narrow), sizeof narrow);
}

inline void put_string(std::string& out, std::string_view text) {
  put_integer(out, text.size());
  out.append(text);
}

// Once it has run short, it stays so and gives only zeros and empty strings. It never allocates
// more than it holds.
class Input {
 public:
  // Returns fewer bytes than were asked for if it fails.
  using ReadAt = std::function<std::string(std::uint64_t offset, std::size_t size)>;

  Input(std::uint64_t size, ReadAt read_at) : size_(size), read_at_(std::move(read_at)) {}
  explicit Input(std::string_view bytes)
      : Input(bytes.size(), [bytes](std::uint64_t offset, std::size_t size) {
          return std::string(bytes.substr(offset, size));
        }) {}

  bool ran_short() const { return ran_short_; }
  bool ended_exactly() const { return !ran_short_ && offset_ == size_; }

  void skip(std::size_t count) {
    ran_short_ = ran_short_ || count > size_ - offset_;
    if (!ran_short_) offset_ += count;
  }

  std::string take(std::size_t count) {
    skip(count);
    if (ran_short_) return {};
    std::string bytes = read_at_(offset_ - count, count);
    ran_short_ = bytes.size() != count;
    if (ran_short_) bytes.clear();
    return bytes;
  }

  std::uint32_t take_integer() {
    std::uint32_t value = 0;
    const std::string bytes = take(sizeof value);
    std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }

  std::string take_string() { return take(take_integer()); }

 private:
  std::uint64_t size_;
  ReadAt read_at_;
  std::uint64_t offset_ = 0;
  bool ran_short_ = false;
};

}  // namespace fpx
