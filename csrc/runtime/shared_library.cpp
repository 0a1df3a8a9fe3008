#include "csrc/runtime/shared_library.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <bit>
#include <cstdint>
#include <stdexcept>
#include <system_error>

#include "csrc/cache/digest.h"
#include "csrc/cache/file_io.h"

namespace fpx {
namespace {

constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;

void* open_or_throw(const std::string& name) {
  void* const handle = dlopen(name.c_str(), kFlags);
  if (handle == nullptr) throw std::runtime_error(fmt::format("cannot load {}", dlerror()));
  return handle;
}

const link_map& link_map_of(void* handle) {
  link_map* map = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) {
    throw std::runtime_error(dlerror());
  }
  return *map;
}

// A compiler is hundreds of megabytes, too much to hash in each process. Evenly spaced blocks take
// in the build id, which lies at one end, and code that any change before it has moved.
std::string sample(const ReadableFile& file) {
  constexpr std::size_t kBlocks = 64;
  constexpr std::size_t kBlockBytes = 16384;
  const auto size = static_cast<std::size_t>(file.status().st_size);
  if (size <= kBlocks * kBlockBytes) return file.read_at(0, size);
  std::string bytes;
  for (std::size_t block = 0; block < kBlocks; ++block) {
    bytes += file.read_at(block * (size - kBlockBytes) / (kBlocks - 1), kBlockBytes);
  }
  return bytes;
}

}  // namespace

SharedLibrary::SharedLibrary(const std::string& name) : SharedLibrary(open_or_throw(name)) {}

SharedLibrary::SharedLibrary(void* handle)
    : handle_(handle), path_(std::filesystem::absolute(link_map_of(handle).l_name)) {}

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
  try {
    const ReadableFile file(path_);
    // A wheel gives the same library another name.
    const std::string name = path_.filename().string();
    return fmt::format("{} {} {}", name.substr(0, name.find(".so")), file.status().st_size,
                       short_digest(sample(file)));
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "cannot read " + path_.string());
  }
}

std::vector<SharedLibrary> SharedLibrary::dependencies(std::string_view prefix) const {
  const link_map& map = link_map_of(handle_);
  std::uintptr_t names = 0;
  for (const ElfW(Dyn)* entry = map.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_STRTAB) names = entry->d_un.d_ptr;
  }
  if (names < map.l_addr) names += map.l_addr;  // not every loader relocates it

  std::vector<SharedLibrary> found;
  for (const ElfW(Dyn)* entry = map.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag != DT_NEEDED) continue;
    const std::string name = std::bit_cast<const char*>(names + entry->d_un.d_val);
    if (!name.starts_with(prefix)) continue;
    if (auto library = if_loaded(name)) found.push_back(*std::move(library));
  }
  return found;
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
