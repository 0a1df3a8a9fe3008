#include "codegen/requantize_emitter.h"

#include <fmt/format.h>

#include <stdexcept>

#include "codegen/instantiate.h"

namespace fpx {
namespace {

constexpr std::string_view kRequantizeMembers = R"(
  FPX_INLINE static constexpr Element rounded() {{
    return {{{}, {}, Encoding{{{}}}}};
  }}
  static constexpr int kK = {};
  static constexpr int kBlockN = {};)";

}  // namespace

Problem requantizing_problem(const Format& format, i64 size_k, InputType input) {
  if (input == InputType::same) throw std::invalid_argument("requantizing needs an 8-bit type");
  Problem problem{&format_of(input), Dtype::float32, size_k, SegmentShapes({1, false})};
  problem.input = input;
  validate(problem);
  problem.format = &format;
  problem.segments = {};
  return problem;
}

KernelSource emit_requantize(const Problem& problem, const Target& target) {
  // Half a tile's rows are 64 adjacent bytes, and give a layer twice the blocks that whole tiles
  // do.
  constexpr int kRows = kTileN / 2;
  constexpr int kMostThreads = 256;
  validate(problem.input, target);
  const Element rounded = info(problem.input).element;
  const Template kernel{
      Kind::requantize, "kernels/requantize.h", "RequantizeArguments",
      fmt::format(kRequantizeMembers, rounded.exponent_bits, rounded.mantissa_bits,
                  static_cast<int>(rounded.encoding), problem.size_k, kRows)};
  const int lanes = target.family->hardware.lanes;
  const i64 tile_rows = kRows * ceil_div(problem.size_k, kTileK);
  const i64 rounds = ceil_div(tile_rows, kMostThreads);
  const int threads = static_cast<int>(ceil_div(tile_rows, rounds * lanes)) * lanes;

  KernelSource source = instantiate(kernel, problem, target, threads);
  source.launch.shared_bytes = threads * static_cast<int>(sizeof(u32));
  source.launch.blocks = 1;
  source.launch.block_m = kRows;
  source.launch.uses_pdl = target.family->has_pdl;
  source.properties.emplace_back("k", std::to_string(problem.size_k));
  describe_input(source);
  return source;
}

}  // namespace fpx
