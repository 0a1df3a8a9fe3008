// One GPU, with the kernels that are loaded on it.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <string>

#include "codegen/emitter.h"
#include "csrc/runtime/driver.h"

namespace fpx {

// Each method queues its work on the stream, after building the kernel if this is its first use.
// Later calls neither format, hash nor allocate. Any thread may call.
class Gpu {
 public:
  static Gpu& get(Vendor vendor, int ordinal);

  const Target& target() const { return target_; }

  // Whether `linear` takes the problem at this M. If not, dequantize and call the vendor's GEMM.
  bool fuses(const Problem& problem, i64 tokens) const;

  void linear(const Problem& problem, const LinearArguments<kMaxSegments>& arguments, Stream stream,
              std::optional<Config> config = std::nullopt);
  void dequantize(const Problem& problem, const DequantizeArguments& arguments, Stream stream);
  void cast(Conversion conversion, const Format& format, const CastArguments& arguments,
            Stream stream);
  void pack(const Format& format, const PackArguments& arguments, Stream stream);

 private:
  struct FusedKey {
    Problem problem;
    int tokens;
    std::optional<Config> config;

    auto operator<=>(const FusedKey&) const = default;
  };

  explicit Gpu(std::unique_ptr<Driver> driver);

  template <class Key, class Emit>
  const LoadedKernel& find_or_load(std::map<Key, LoadedKernel>& kernels, const Key& key,
                                   Stream stream, Emit emit);
  LoadedKernel load(const KernelSource& source, Stream stream);
  void convert(Conversion conversion, const Format& format, i64 items, const void* arguments,
               Stream stream);

  std::unique_ptr<Driver> driver_;
  Target target_;
  std::shared_mutex mutex_;
  std::map<FusedKey, LoadedKernel> fused_;
  std::map<Problem, LoadedKernel> dequantizers_;
  std::map<std::pair<Conversion, const Format*>, LoadedKernel> conversions_;
  std::list<std::string> binaries_;  // a runtime may read its code object late
};

}  // namespace fpx
