#include "csrc/runtime/compiler.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "csrc/runtime/environment.h"
#include "csrc/runtime/library_search.h"
#include "csrc/runtime/rtc_api.h"

namespace fpx {
namespace {

void check(const RtcApi& api, int status) {
  if (status == 0) return;
  const char* const text = api.error_string(status);
  throw std::runtime_error(fmt::format("{} error {} {}", api.prefix, status, text ? text : ""));
}

std::string requirement(const Target& target) {
  const Family& family = *target.family;
  return family.needs.empty() ? ""
                              : fmt::format(" ({} needs {} or later)", family.name, family.needs);
}

std::string read_log(const RtcApi& api, RtcApi::Program program) {
  std::size_t size = 0;
  check(api, api.log_size(program, &size));
  std::string log(size, '\0');
  if (size > 0) check(api, api.log(program, log.data()));
  log.erase(log.find_last_not_of(std::string_view("\0\n", 2)) + 1);
  return log;
}

std::string run(const RtcApi& api, const KernelSource& source,
                const std::vector<std::string>& flags) {
  RtcApi::Program program = nullptr;
  check(api, api.create(&program, source.text.c_str(), source.name.c_str(), 0, nullptr, nullptr));
  const std::unique_ptr<RtcApi::Program, decltype(api.destroy)> owner(&program, api.destroy);

  std::vector<const char*> arguments(flags.size());
  std::ranges::transform(flags, arguments.begin(), &std::string::c_str);
  const int status = api.compile(program, static_cast<int>(arguments.size()), arguments.data());
  if (status == RtcApi::kInvalidOption) {
    throw std::invalid_argument(
        fmt::format("{} cannot compile for {}: {}", api.library.path().string(),
                    source.target.name + requirement(source.target), read_log(api, program)));
  }
  if (status != 0) {
    const std::string log = read_log(api, program);
    const std::string failure =
        fmt::format("{} failed to compile {} for {}{} with error {}", api.library.path().string(),
                    source.name, source.target.name, requirement(source.target), status);
    if (!log.empty()) throw CompileError(fmt::format("{}:\n{}", failure, log));
    throw std::runtime_error(failure + ": it gave no reason; check that TMPDIR can be written to");
  }

  std::size_t size = 0;
  check(api, api.binary_size(program, &size));
  std::string binary(size, '\0');
  check(api, api.get_binary(program, binary.data()));
  return binary;
}

class HipRtc final : public Compiler {
 public:
  std::string path() const override { return api_.library.path().string(); }

  std::string recipe(const Target& target) const override {
    return fmt::format("{}; {}; {} {} {}", api_.library.identity(), comgr_.identity(),
                       fmt::join(flags(target), " "), environment("HIPRTC_COMPILE_OPTIONS_APPEND"),
                       environment("HIPRTC_LINK_OPTIONS_APPEND"));
  }

  std::string compile(const KernelSource& source) const override {
    // hipRTC would crash the process.
    if (!comgr_.knows(source.target)) {
      throw std::invalid_argument(fmt::format("{} does not know the target {}; it knows {}", path(),
                                              source.target.name + requirement(source.target),
                                              fmt::join(comgr_.processors(), ", ")));
    }
    return run(api_, source, flags(source.target));
  }

  const Comgr& comgr() const { return comgr_; }

 private:
  static std::vector<std::string> flags(const Target& target) {
    // Without -fuse-cuid=none the same source gives different bytes each time.
    return {"--offload-arch=" + target.name, "-std=c++20", "-O3", "-fuse-cuid=none"};
  }

  // The one beside the process's HIP runtime makes code objects that this runtime can load.
  static SharedLibrary open_hiprtc() {
    const LibraryQuery query{"libhiprtc", "FPX_HIPRTC", loaded_directory("libamdhip64"),
                             "Install ROCm 6.3 or later, or set FPX_HIPRTC to the file."};
    // In a wheel the loader would not find comgr, whose file name has no version.
    if (const auto file = locate_library(query)) {
      if (const auto comgr = find_in(file->parent_path(), "libamd_comgr")) {
        SharedLibrary::try_open(comgr->string());
      }
    }
    return open_library(query);
  }

  RtcApi api_{open_hiprtc(), "hiprtc", "Code"};
  // hipRTC opens comgr by its soname, which finds a library that is already loaded.
  Comgr comgr_{open_library({"libamd_comgr", nullptr, api_.library.path().parent_path(),
                             "It comes with ROCm, and hipRTC needs it."})};
};

class Nvrtc final : public Compiler {
 public:
  Nvrtc() {
    // NVRTC opens this by its soname, and wheels keep it off the loader's path.
    if (const auto builtins = find_in(api_.library.path().parent_path(), "libnvrtc-builtins")) {
      SharedLibrary::try_open(builtins->string());
    }
  }

  std::string path() const override { return api_.library.path().string(); }

  std::string recipe(const Target& target) const override {
    return fmt::format("{}; {}", api_.library.identity(), fmt::join(flags(target), " "));
  }

  std::string compile(const KernelSource& source) const override {
    return run(api_, source, flags(source.target));
  }

 private:
  static std::vector<std::string> flags(const Target& target) {
    // Only code for this one architecture may use wgmma.
    const std::string suffix = target.name == "sm_90" ? "a" : "";
    return {"--gpu-architecture=" + target.name + suffix, "--std=c++20", "-default-device"};
  }

  RtcApi api_{open_library({"libnvrtc", nullptr, {}, "It comes with torch's CUDA builds."}),
              "nvrtc", "CUBIN"};
};

const HipRtc& hiprtc() {
  static const HipRtc compiler;
  return compiler;
}

}  // namespace

const Compiler& compiler_for(Vendor vendor) {
  if (vendor == Vendor::amd) return hiprtc();
  static const Nvrtc nvrtc;
  return nvrtc;
}

const Comgr& comgr() { return hiprtc().comgr(); }

}  // namespace fpx
