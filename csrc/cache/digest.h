// The hash behind keys and checksums.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace fpx {

constexpr std::size_t kDigestBytes = 32;
constexpr std::size_t kKeyDigits = 16;

// The module `_core` supplies SHA-256 from Python's hashlib, so that building needs no library.
using DigestFunction = std::string (*)(std::string_view);
void set_digest_function(DigestFunction function);

// It may wait for Python's lock, so call these with none of ours held.
std::string digest(std::string_view bytes);
std::string short_digest(std::string_view bytes);  // kKeyDigits hexadecimal digits

bool is_short_digest(std::string_view text);

}  // namespace fpx
