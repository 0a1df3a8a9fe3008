#include "codegen/device_headers.h"

#include <map>
#include <set>

namespace fpx {
namespace {

std::string_view header_text(std::string_view name) {
  static const std::map<std::string_view, std::string_view> headers{
#include "embedded_headers.inc"
  };
  return headers.at(name);
}

void append_header(std::string_view name, std::set<std::string_view>& seen, std::string& out) {
  constexpr std::string_view kInclude = "#include \"codegen/device/";
  if (!seen.insert(name).second) return;
  std::string_view rest = header_text(name);
  while (!rest.empty()) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.starts_with(kInclude)) {
      append_header(line.substr(kInclude.size(), line.rfind('"') - kInclude.size()), seen, out);
    } else if (line != "#pragma once") {
      out.append(line).push_back('\n');
    }
  }
}

}  // namespace

std::string join_device_headers(const std::vector<std::string_view>& names) {
  std::set<std::string_view> seen;
  std::string out;
  for (const std::string_view name : names) append_header(name, seen, out);
  return out;
}

}  // namespace fpx
