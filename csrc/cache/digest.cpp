#include "csrc/cache/digest.h"

#include <stdexcept>

namespace fpx {
namespace {

constexpr std::string_view kDigits = "0123456789abcdef";

DigestFunction current_function = nullptr;

}  // namespace

void set_digest_function(DigestFunction function) { current_function = function; }

std::string digest(std::string_view bytes) {
  if (current_function == nullptr) throw std::logic_error("torch_fpx_backend._core is not loaded");
  return current_function(bytes);
}

std::string short_digest(std::string_view bytes) {
  std::string digits;
  for (const unsigned char byte : digest(bytes).substr(0, kKeyDigits / 2)) {
    digits += {kDigits[byte / 16], kDigits[byte % 16]};
  }
  return digits;
}

bool is_short_digest(std::string_view text) {
  return text.size() == kKeyDigits && text.find_first_not_of(kDigits) == std::string_view::npos;
}

}  // namespace fpx
