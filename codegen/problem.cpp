#include "codegen/problem.h"

#include <fmt/format.h>

#include <array>
#include <stdexcept>
#include <utility>

namespace fpx {
namespace {

#define FPX_EPILOGUE_ROWS(plain, gated, Function, formula)     \
  EpilogueInfo{Epilogue::plain, #plain, #plain, #Function, 1}, \
      EpilogueInfo{Epilogue::gated, #gated, #plain, "Glu<" #Function ">", 2},
constexpr std::array kEpilogues{
    EpilogueInfo{Epilogue::identity, "identity", "identity", "Identity", 1},
    FPX_ACTIVATIONS(FPX_EPILOGUE_ROWS)};

// Kernels count along N and K in 32 bits, with room for padding. Offsets have 64.
constexpr i64 kMaxExtent = i64{1} << 30;

void validate_extent(std::string_view name, i64 extent) {
  if (extent < 1 || extent > kMaxExtent) {
    throw std::invalid_argument(
        fmt::format("{} is {}, but a kernel needs 1 to {}", name, extent, kMaxExtent));
  }
}

void validate_margins(const Problem& problem) {
  const auto is_regular = [](i64 width) {
    return width >= 0 && width <= kMaxExtent && width % kVectorK == 0;
  };
  const std::array widths{problem.margins.left, problem.segments[0].size_n, problem.margins.right};
  if (problem.epilogue == Epilogue::identity || problem.output != InputType::same ||
      std::cmp_not_equal(problem.segments.size(), info(problem.epilogue).operands) ||
      problem.has_gate || problem.has_residual || !std::ranges::all_of(widths, is_regular)) {
    throw std::invalid_argument(
        "only one activation with no gate, residual or rounding can have margins, and 8 must "
        "divide "
        "them and its N");
  }
  validate_extent("N", problem.output_width(0));
}

void validate_experts(const Problem& problem) {
  const std::size_t count = problem.segments.size();
  if (std::cmp_not_equal(count, info(problem.epilogue).operands) ||
      problem.segments[0] != problem.segments[count - 1] ||
      (count > 1 && problem.segments[0].size_n % kTileN != 0) || problem.has_gate ||
      problem.has_residual || problem.has_low_rank || problem.margins != Margins{} ||
      problem.storage.is_foreign() || problem.input != InputType::same ||
      problem.output != InputType::same) {
    throw std::invalid_argument(
        "experts take our own layout, and fuse only a bias and an activation. The halves of their "
        "GLU must be alike, with an N that 16 divides");
  }
}

void validate_norm(const Problem& problem) {
  if (problem.norm.step_count() > kMaxInputNormSteps || problem.input != InputType::same ||
      problem.storage.is_foreign() || problem.experts != Experts::none ||
      problem.size_k % kStepK != 0 || problem.size_k > kMaxNormalizedK) {
    throw std::invalid_argument(fmt::format(
        "a linear's norm has up to {} steps, and needs our own layout, unrounded activations, and "
        "a K that is a multiple of 16 up to {}",
        kMaxInputNormSteps, kMaxNormalizedK));
  }
}

}  // namespace

std::span<const EpilogueInfo> all_epilogues() { return kEpilogues; }

const EpilogueInfo& info(Epilogue epilogue) {
  return kEpilogues.at(static_cast<std::size_t>(epilogue));
}

Epilogue find_epilogue(std::string_view name) {
  for (const EpilogueInfo& row : kEpilogues) {
    if (row.name == name) return row.epilogue;
  }
  throw std::invalid_argument(fmt::format("unknown epilogue {:?}", name));
}

void SegmentShapes::push_back(SegmentShape shape) {
  if (size_ == shapes_.size()) {
    throw std::invalid_argument(fmt::format("a problem has at most {} segments", kMaxSegments));
  }
  shapes_[size_++] = shape;
}

Layout Problem::layout() const {
  return storage.is_foreign() ? foreign_layout(format->layout.element, storage) : format->layout;
}

std::string_view Problem::format_name() const {
  return storage.is_foreign() ? kElements[format->element_index].name : format->name;
}

i64 Problem::first_column(std::size_t segment) const {
  i64 column = margins.left;
  for (std::size_t i = 0; concatenates && i < segment; ++i) column += segments[i].size_n;
  return column;
}

i64 Problem::output_width(std::size_t segment) const {
  return concatenates ? first_column(segments.size()) : segments[segment].size_n + margins.total();
}

void validate(const Problem& problem) {
  const std::size_t count = problem.segments.size();
  if (count == 0) throw std::invalid_argument("a problem needs a segment");
  validate_extent("K", problem.size_k);
  const EpilogueInfo& epilogue = info(problem.epilogue);
  for (std::size_t i = 0; i < count; ++i) {
    validate_extent("N", problem.segments[i].size_n);
    if (count % epilogue.operands != 0 ||
        problem.segments[i].size_n != problem.segments[i - i % epilogue.operands].size_n) {
      throw std::invalid_argument(
          fmt::format("{} takes segments in pairs of equal N", epilogue.name));
    }
  }
  if ((problem.has_gate || problem.has_residual) && std::cmp_not_equal(count, epilogue.operands)) {
    throw std::invalid_argument("a gate or a residual needs exactly one output");
  }
  if (problem.concatenates) {
    const auto is_ragged = [](const SegmentShape& shape) { return shape.size_n % kTileN != 0; };
    if (!problem.is_plain() || std::ranges::any_of(problem.segments, is_ragged)) {
      throw std::invalid_argument(
          "concatenated products take no activation, gate or residual, and 16 must divide each N");
    }
    validate_extent("N", problem.output_width(0));
  }
  if (const i64 size_n = problem.segments[0].size_n;
      problem.output != InputType::same &&
      (problem.epilogue == Epilogue::identity || std::cmp_not_equal(count, epilogue.operands) ||
       problem.has_gate || problem.has_residual || size_n % kStepK != 0 || size_n > kMaxRoundedN)) {
    throw std::invalid_argument(fmt::format(
        "only one activation with no gate or residual can be rounded to 8 bits, and its N must be "
        "a multiple of 16 up to {}",
        kMaxRoundedN));
  }
  if (problem.margins != Margins{}) validate_margins(problem);
  if (problem.experts != Experts::none) validate_experts(problem);
  if (problem.norm) validate_norm(problem);
  if (problem.has_low_rank && problem.storage.is_foreign()) {
    throw std::invalid_argument("a low-rank term needs a weight in our own layout");
  }
  if (problem.input == InputType::same) return;
  if (problem.storage.is_foreign()) {
    throw std::invalid_argument("8-bit activations need a weight in our own layout");
  }
  if (problem.size_k % kStepK != 0) {
    throw std::invalid_argument(
        fmt::format("8-bit activations need 16 to divide K={}", problem.size_k));
  }
  validate(problem.input, *problem.format);
}

i64 n_blocks(const Problem& problem, int n_tiles) {
  i64 blocks = 0;
  for (std::size_t i = 0; i < problem.segments.size(); i += info(problem.epilogue).operands) {
    blocks += ceil_div(problem.segments[i].size_n, i64{n_tiles} * kTileN);
  }
  return blocks;
}

}  // namespace fpx
