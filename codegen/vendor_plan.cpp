#include "codegen/vendor_plan.h"

#include <algorithm>

#include "codegen/plain_emitter.h"

namespace fpx {
namespace {

// Whole tiles, and at least 256 bytes of weights: the vendor's GEMM is slower on less alignment.
constexpr i64 kAlignedRows = 128;
// Up to here, writing and reading the dense weight is much of the GEMM's time.
constexpr i64 kMostFusedM = 256;
// torch's int8 GEMM refuses 16 tokens or fewer, and no 8-bit GEMM wins with so few.
constexpr i64 kFewest8BitM = 64;

// The rows that are dense at one time. They are one launch of the dequantize kernel.
using Panel = std::vector<WeightRows>;

i64 aligned_rows(i64 rows) { return ceil_div(rows, kAlignedRows) * kAlignedRows; }

// A GLU's two operands are neighbours, as are concatenated weights, so that one GEMM takes them.
std::vector<Panel> panels_of(const Problem& problem) {
  const int operands = info(problem.epilogue).operands;
  std::vector<Panel> panels;
  i64 place = kMaxDenseRows;
  for (std::size_t segment = 0; segment < problem.segments.size(); segment += operands) {
    const i64 size_n = problem.segments[segment].size_n;
    const i64 part = aligned_rows(ceil_div(size_n, ceil_div(size_n * operands, kMaxDenseRows)));
    for (i64 first = 0; first < size_n; first += part) {
      const i64 rows = std::min(part, size_n - first);
      if (!problem.concatenates) place = aligned_rows(place);
      if (first > 0 || place + rows * operands > kMaxDenseRows) {
        panels.emplace_back();
        place = 0;
      }
      for (int i = 0; i < operands; ++i, place += rows) {
        panels.back().push_back({segment + i, first, rows, place});
      }
    }
  }
  return panels;
}

// Whether its GEMM writes to scratch memory, even if it applies all scales.
bool has_own_product(const Problem& problem) {
  return info(problem.epilogue).operands == 2 || problem.margins.total() > 0;
}

bool splits_an_output(const Problem& problem) {
  return std::ranges::any_of(panels_of(problem), [&](const Panel& panel) {
    return problem.first_column(panel.front().segment) + panel.front().first_row > 0;
  });
}

std::string_view config_of(VendorGemm gemm, InputType input) {
  if (input == InputType::same) return "";
  if (gemm == VendorGemm::wide) return "activations widened";
  if (gemm == VendorGemm::scaled) return "fp8";
  return input == InputType::int8 ? "int8" : "fp8 scaled afterwards";
}

}  // namespace

std::vector<VendorGemm> eight_bit_gemms(const Problem& problem, const Target& target, i64 size_m) {
  const auto is_ragged = [](const SegmentShape& shape) { return shape.size_n % 16 != 0; };
  // hipBLASLt has no code without a matrix unit.
  if (problem.input == InputType::same || !fused_obstacle(problem).empty() ||
      target.family->unit.cycles == 0 || m_bucket(size_m) < kFewest8BitM ||
      std::ranges::any_of(problem.segments, is_ragged)) {
    return {};
  }
  // With a scale for each row, torch on ROCm writes only bfloat16.
  const bool writes_dtype =
      target.family->vendor == Vendor::nvidia || problem.dtype == Dtype::bfloat16;
  const bool writes_whole_rows = has_own_product(problem) || !splits_an_output(problem);
  std::vector<VendorGemm> gemms;
  if (problem.input != InputType::int8 && writes_dtype && writes_whole_rows)
    gemms.push_back(VendorGemm::scaled);
  // A low-rank term is added to the GEMM's result, which must have its scales by then.
  if (!problem.has_low_rank) gemms.push_back(VendorGemm::unscaled);
  return gemms;
}

std::optional<VendorGemm> leading_gemm(const Problem& problem, const Target& target, i64 size_m) {
  const Kind usual = paths(problem, target, size_m).front();
  if (size_m <= kMostFusedM || usual == Kind::warpgroup) return std::nullopt;
  if (problem.input == InputType::same) {
    return usual == Kind::vendor_gemm ? std::optional(VendorGemm::wide) : std::nullopt;
  }
  // The int8 GEMM writes four bytes an output, which another pass must read.
  const std::vector<VendorGemm> gemms = eight_bit_gemms(problem, target, size_m);
  if (gemms.empty() || problem.input == InputType::int8) return std::nullopt;
  return gemms.front();
}

PlanSource vendor_plan(const Problem& problem, VendorGemm gemm, const Target& target) {
  const auto with_input = [&](bool has_8_bits) {
    Problem changed = problem;
    if (!has_8_bits) changed.input = InputType::same;
    return changed;
  };
  PlanSource plan{{Kind::vendor_gemm, std::string(config_of(gemm, problem.input)), {}},
                  {emit_dequantize(with_input(gemm != VendorGemm::wide), target)}};
  plan.gemm = gemm;
  const bool is_unscaled = gemm == VendorGemm::unscaled;
  const int operands = info(problem.epilogue).operands;
  for (const Panel& panel : panels_of(problem)) {
    plan.launches.push_back({Kind::dequantize, 0, panel});
    plan.dense_rows = std::max(plan.dense_rows, panel.back().place + panel.back().size_n);
    const i64 step = problem.concatenates ? std::ssize(panel) : operands;
    for (auto first = panel.begin(); first != panel.end(); first += step) {
      Launch launch{Kind::vendor_gemm, 0, {first, first + step}};
      plan.launches.push_back(launch);
      if (problem.is_plain() && !is_unscaled) continue;
      if (has_own_product(problem) || is_unscaled || problem.output != InputType::same) {
        plan.product_columns = std::max(plan.product_columns, launch.size_n());
      }
      launch.kind = Kind::epilogue;
      launch.kernel = add_once(plan.kernels, emit_epilogue(with_input(is_unscaled), first->segment,
                                                           target, launch.size_n() / operands));
      plan.launches.push_back(launch);
    }
  }
  return plan;
}

}  // namespace fpx
