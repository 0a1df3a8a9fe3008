#include "codegen/plain_emitter.h"

#include <fmt/format.h>

#include "codegen/instantiate.h"

namespace fpx {
namespace {

using fmt::arg;

constexpr std::string_view kEpilogueMembers = R"(
  static constexpr int kN = {size_n};
  static constexpr int kThreadItems = {thread_items};)";

constexpr std::string_view kDequantizeMembers = R"(
  using Value = {value};
  static constexpr int kN = {size_n};
  static constexpr int kK = {size_k};
  static constexpr int {own_name} = {own_value};)";

constexpr std::string_view kCastMembers = R"(
  using Value = {value};
  static constexpr int kThreadItems = {thread_items};)";

}  // namespace

KernelSource emit_epilogue(const Problem& problem, std::size_t segment, const Target& target) {
  const Problem output = problem.epilogue_of(segment);
  const i64 size_n = output.segments[0].size_n;
  const int thread_items = size_n % 8 == 0 ? 16 / info(output.dtype).bytes : 1;
  const Template kernel{
      Kind::epilogue, "kernels/epilogue.h", "EpilogueArguments",
      output_members(output) +
          fmt::format(kEpilogueMembers, arg("size_n", size_n), arg("thread_items", thread_items))};
  KernelSource source = instantiate(kernel, output, target, 256);
  source.launch.thread_items = thread_items;
  source.properties.emplace_back("dtype", info(output.dtype).name);
  source.properties.emplace_back("n", std::to_string(size_n));
  describe_epilogue(source);
  return source;
}

KernelSource emit_dequantize(const Problem& problem, std::size_t segment, const Target& target) {
  constexpr int kTilesPerBlock = 2;
  constexpr int kForeignBlockN = 32;
  const i64 size_n = problem.segments[segment].size_n;
  const Problem weight = problem.weight_of(segment);
  validate(weight);
  const bool is_foreign = weight.storage.is_foreign();
  // The padding is one store of each quarter, which puts neighbouring rows in different banks.
  const int row_bytes = (kTileK + 2 * kQuarters) * info(weight.dtype).bytes;
  const Template kernel{
      Kind::dequantize, is_foreign ? "kernels/foreign_dequantize.h" : "kernels/dequantize.h",
      "DequantizeArguments",
      fmt::format(kDequantizeMembers, arg("value", info(weight.dtype).device_type),
                  arg("size_n", size_n), arg("size_k", weight.size_k),
                  arg("own_name", is_foreign ? "kBlockN" : "kRowBytes"),
                  arg("own_value", is_foreign ? kForeignBlockN : row_bytes))};

  KernelSource source = instantiate(kernel, weight, target, kTilesPerBlock * kChunks);
  if (is_foreign) {
    source.launch.blocks = ceil_div(size_n, kForeignBlockN) * ceil_div(weight.size_k, kTileK);
  } else {
    source.launch.shared_bytes = kTilesPerBlock * kTileN * row_bytes;
    source.launch.blocks = ceil_div(tile_count(size_n, weight.size_k), kTilesPerBlock);
  }
  source.launch.uses_pdl = target.family->has_pdl;
  describe_shape(source, weight.dtype, std::to_string(size_n), weight.size_k);
  return source;
}

KernelSource emit_conversion(Kind conversion, const Format& format, const Target& target,
                             Dtype dtype) {
  constexpr int kThreads = 256;
  const Problem problem{&format, dtype, 0, {}};
  if (conversion == Kind::pack) {
    return instantiate({Kind::pack, "kernels/conversions.h", "PackArguments", ""}, problem, target,
                       kThreads);
  }

  const int thread_items = 64 / info(dtype).bytes;
  const Template kernel{conversion, "kernels/conversions.h", "CastArguments",
                        fmt::format(kCastMembers, arg("value", info(dtype).device_type),
                                    arg("thread_items", thread_items))};
  KernelSource source = instantiate(kernel, problem, target, kThreads);
  source.launch.thread_items = thread_items;
  source.properties.emplace_back("dtype", info(dtype).name);
  return source;
}

}  // namespace fpx
