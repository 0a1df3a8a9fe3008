// What a linear kernel is specialised on. M is no part of it.
#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <span>
#include <string_view>

#include "codegen/descriptor.h"
#include "codegen/device/common/arguments.h"
#include "codegen/device/common/epilogues.h"
#include "codegen/input.h"
#include "codegen/norm.h"

namespace fpx {

#define FPX_ENUMERATORS(plain, gated, Function, formula) plain, gated,
enum class Epilogue : std::uint8_t { identity, FPX_ACTIVATIONS(FPX_ENUMERATORS) };

struct EpilogueInfo {
  Epilogue epilogue;
  std::string_view name;
  std::string_view activation;   // the function's name
  std::string_view device_type;  // in epilogues.h
  int operands;                  // consecutive segments that make one output
};

std::span<const EpilogueInfo> all_epilogues();
const EpilogueInfo& info(Epilogue epilogue);
Epilogue find_epilogue(std::string_view name);

struct SegmentShape {
  i64 size_n;
  bool has_bias;

  auto operator<=>(const SegmentShape&) const = default;
};

// Held in place, so that a warm call can describe its problem without allocating.
class SegmentShapes {
 public:
  SegmentShapes() = default;
  explicit SegmentShapes(SegmentShape only) : size_(1), shapes_{only} {}

  void push_back(SegmentShape shape);
  std::size_t size() const { return size_; }
  const SegmentShape& operator[](std::size_t index) const { return shapes_[index]; }
  const SegmentShape* begin() const { return shapes_.data(); }
  const SegmentShape* end() const { return begin() + size_; }

  std::strong_ordering operator<=>(const SegmentShapes& other) const {
    return std::lexicographical_compare_three_way(begin(), end(), other.begin(), other.end());
  }
  bool operator==(const SegmentShapes& other) const { return std::ranges::equal(*this, other); }

 private:
  std::size_t size_ = 0;
  std::array<SegmentShape, kMaxSegments> shapes_{};
};

// One block holds a token while it is rounded.
constexpr i64 kMaxRoundedN = 32768;
// Shared memory holds a token that a linear normalizes.
constexpr i64 kMaxNormalizedK = 16384;

// Columns on each side of an output, which no kernel writes.
struct Margins {
  i64 left = 0;
  i64 right = 0;

  i64 total() const { return left + right; }
  auto operator<=>(const Margins&) const = default;
};

// A mixture of experts has the problem's weights once for each expert. Each slot of a token picks
// one, and the slots' results stay apart or are summed.
enum class Experts : std::uint8_t { none, apart, summed };

// Weights that multiply the same activations. One output may be residual + gate * epilogue.
struct Problem {
  const Format* format;
  Dtype dtype;
  i64 size_k;
  SegmentShapes segments;
  Epilogue epilogue = Epilogue::identity;
  Storage storage{};  // if it is another library's, the format gives only the element
  InputType input = InputType::same;
  bool has_gate = false;
  bool has_residual = false;
  bool concatenates = false;  // the products along N, into one output
  // An activation's result may be rounded to the next linear's 8 bits, with a scale for each token.
  InputType output = InputType::same;
  bool has_low_rank = false;  // whether a segment may have a LowRankTerm, of any rank
  Margins margins{};
  Experts experts = Experts::none;
  Norm norm{};  // of the input. Among a linear's kernels, only the small-M kernel has one

  int input_bytes() const { return input == InputType::same ? info(dtype).bytes : 1; }
  bool is_plain() const { return epilogue == Epilogue::identity && !has_gate && !has_residual; }
  Layout layout() const;
  std::string_view format_name() const;

  // Where a segment's product starts in its output, and that output's width.
  i64 first_column(std::size_t segment) const;
  i64 output_width(std::size_t segment) const;

  auto operator<=>(const Problem&) const = default;
};

// One weight, with nothing fused but its bias. It is inline because every call runs it.
inline Problem plain_problem(const WeightDescriptor& weight, Dtype dtype, bool has_bias) {
  return {weight.format,      dtype,
          weight.size_k,      SegmentShapes({weight.size_n, has_bias}),
          Epilogue::identity, weight.storage};
}

// Throws std::invalid_argument unless a kernel can be generated.
void validate(const Problem& problem);

// The blocks that cover all outputs along N, at `n_tiles` tiles each.
i64 n_blocks(const Problem& problem, int n_tiles);

}  // namespace fpx
