#include "codegen/problem.h"

#include <fmt/format.h>

#include <array>
#include <stdexcept>

namespace fpx {
namespace {

constexpr std::array kEpilogues{
    EpilogueInfo{Epilogue::identity, "identity", "Identity", 1},
    EpilogueInfo{Epilogue::swiglu, "swiglu", "SwiGlu", 2},
};

// Kernels count along N and K in 32 bits, with room for padding. Offsets have 64.
constexpr i64 kMaxExtent = i64{1} << 30;

void validate_extent(std::string_view name, i64 extent) {
  if (extent < 1 || extent > kMaxExtent) {
    throw std::invalid_argument(
        fmt::format("{} is {}, but a kernel needs 1 to {}", name, extent, kMaxExtent));
  }
}

}  // namespace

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

void validate(const Problem& problem) {
  const std::size_t count = problem.segments.size();
  if (count == 0) throw std::invalid_argument("a problem needs a segment");
  validate_extent("K", problem.depth);
  const EpilogueInfo& epilogue = info(problem.epilogue);
  for (std::size_t i = 0; i < count; ++i) {
    validate_extent("N", problem.segments[i].rows);
    if (count % epilogue.operands != 0 ||
        problem.segments[i].rows != problem.segments[i - i % epilogue.operands].rows) {
      throw std::invalid_argument(
          fmt::format("{} takes segments in pairs of equal N", epilogue.name));
    }
  }
}

i64 row_blocks(const Problem& problem, int row_tiles) {
  i64 blocks = 0;
  for (std::size_t i = 0; i < problem.segments.size(); i += info(problem.epilogue).operands) {
    blocks += ceil_div(problem.segments[i].rows, i64{row_tiles} * kTileRows);
  }
  return blocks;
}

}  // namespace fpx
