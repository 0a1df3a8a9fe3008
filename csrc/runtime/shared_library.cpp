#include "csrc/runtime/shared_library.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <stdexcept>

namespace fpx {
namespace {

constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;

void* open_or_throw(const std::string& name) {
  void* const handle = dlopen(name.c_str(), kFlags);
  if (handle == nullptr) throw std::runtime_error(fmt::format("cannot load {}", dlerror()));
  return handle;
}

}  // namespace

SharedLibrary::SharedLibrary(const std::string& name) : SharedLibrary(open_or_throw(name)) {}

SharedLibrary::SharedLibrary(void* handle) : handle_(handle) {
  link_map* map = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) {
    throw std::runtime_error(dlerror());
  }
  path_ = std::filesystem::absolute(map->l_name);
}

std::optional<SharedLibrary> SharedLibrary::try_open(const std::string& name) {
  if (void* const handle = dlopen(name.c_str(), kFlags)) return SharedLibrary(handle);
  return std::nullopt;
}

std::optional<SharedLibrary> SharedLibrary::if_loaded(const std::string& name) {
  if (void* const handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
    return SharedLibrary(handle);
  }
  return std::nullopt;
}

std::string SharedLibrary::identity() const {
  const auto file = std::filesystem::canonical(path_);
  const auto modified = std::filesystem::last_write_time(file).time_since_epoch().count();
  return fmt::format("{} {} {:x}", file.filename().string(), std::filesystem::file_size(file),
                     static_cast<unsigned long long>(modified));
}

SharedLibrary::Symbol SharedLibrary::operator[](const std::string& name) const {
  void* const address = dlsym(handle_, name.c_str());
  if (address == nullptr) {
    throw std::runtime_error(
        fmt::format("{} has no {}: it is too old, or another library", path_.string(), name));
  }
  return {address};
}

}  // namespace fpx
