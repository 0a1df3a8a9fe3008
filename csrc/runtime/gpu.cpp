#include "csrc/runtime/gpu.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "codegen/choice.h"
#include "csrc/runtime/build.h"
#include "csrc/runtime/log.h"

namespace fpx {
namespace {

constexpr i64 kMaxConversionBlocks = i64{1} << 16;

void warn_once_of_unwritable_cache(const std::string& reason) {
  static std::atomic_flag warned;
  if (warned.test_and_set()) return;
  log(LogLevel::warning,
      fmt::format("kernels are kept in memory only, and will be compiled again: {}", reason));
}

}  // namespace

Gpu::Gpu(std::unique_ptr<Driver> driver)
    : driver_(std::move(driver)), target_(parse_target(driver_->target_name())) {}

Gpu& Gpu::get(Vendor vendor, int ordinal) {
  static std::mutex mutex;
  // Never destroyed: another thread may still launch while the process exits.
  static auto& gpus = *new std::map<std::pair<Vendor, int>, std::unique_ptr<Gpu>>;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Gpu>& gpu = gpus[{vendor, ordinal}];
  if (!gpu) {
    gpu.reset(
        new Gpu(vendor == Vendor::amd ? open_hip_device(ordinal) : open_cuda_device(ordinal)));
  }
  return *gpu;
}

LoadedKernel Gpu::load(const KernelSource& source, Stream stream) {
  if (driver_->is_capturing(stream)) {
    throw std::runtime_error(
        fmt::format("a kernel cannot be loaded while a graph is captured. Run the same call once "
                    "before the capture, as a warm-up. It needs {}",
                    describe(source)));
  }
  BuiltKernel built = build(source);
  if (!built.write_error.empty()) warn_once_of_unwritable_cache(built.write_error);

  std::unique_lock lock(mutex_);
  const std::string& binary = binaries_.emplace_back(std::move(built.entry.binary));
  lock.unlock();
  return {driver_->load(source, binary), source.launch};
}

// No lock is held during a compile. Two threads may then load one kernel, and the first is kept.
template <class Key, class Emit>
const LoadedKernel& Gpu::find_or_load(std::map<Key, LoadedKernel>& kernels, const Key& key,
                                      Stream stream, Emit emit) {
  {
    const std::shared_lock lock(mutex_);
    if (const auto found = kernels.find(key); found != kernels.end()) return found->second;
  }
  const LoadedKernel kernel = load(emit(), stream);
  const std::scoped_lock lock(mutex_);
  return kernels.emplace(key, kernel).first->second;
}

bool Gpu::fuses(const Problem& problem, i64 tokens) const {
  return tokens <= 64 && fused_obstacle(problem).empty();
}

void Gpu::linear(const Problem& problem, const LinearArguments<kMaxSegments>& arguments,
                 Stream stream, std::optional<Config> config) {
  const int tokens = config ? config->tokens : int(token_class(arguments.tokens));
  const LoadedKernel& kernel = find_or_load(fused_, FusedKey{problem, tokens, config}, stream, [&] {
    return emit_small_m(problem, config ? *config : choose_config(problem, target_, tokens),
                        target_);
  });
  const Grid grid = kernel.launch.grid(arguments.tokens);
  driver_->launch(kernel, grid, stream, &arguments);
}

void Gpu::dequantize(const Problem& problem, const DequantizeArguments& arguments, Stream stream) {
  const LoadedKernel& kernel = find_or_load(dequantizers_, problem, stream, [&] {
    return emit_dequantize(*problem.format, problem.dtype, problem.segments[0].rows, problem.depth,
                           target_);
  });
  driver_->launch(kernel, kernel.launch.grid(0), stream, &arguments);
}

void Gpu::convert(Conversion conversion, const Format& format, i64 items, const void* arguments,
                  Stream stream) {
  const LoadedKernel& kernel =
      find_or_load(conversions_, std::pair{conversion, &format}, stream,
                   [&] { return emit_conversion(conversion, format, target_); });
  const i64 blocks = std::min(ceil_div(items, kernel.launch.threads), kMaxConversionBlocks);
  driver_->launch(kernel, {blocks}, stream, arguments);
}

void Gpu::cast(Conversion conversion, const Format& format, const CastArguments& arguments,
               Stream stream) {
  convert(conversion, format, arguments.count, &arguments, stream);
}

void Gpu::pack(const Format& format, const PackArguments& arguments, Stream stream) {
  convert(Conversion::pack, format, tile_count(arguments.rows, arguments.depth) * kChunks,
          &arguments, stream);
}

}  // namespace fpx
