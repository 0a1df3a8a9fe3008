// A plan is one way to run a problem: a list of launches, and the scratch memory that they share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "codegen/choice.h"

namespace fpx {

// Adjacent rows of one weight, and where they are while they are dense.
struct WeightRows {
  std::size_t segment;
  i64 first_row;
  i64 size_n;
  i64 place;  // their first row in the scratch memory
};

struct Launch {
  Kind kind;
  std::size_t kernel = 0;  // among the plan's. The vendor's GEMM has none
  // What it works on, by rising place. A fused kernel takes all weights, and has none of these.
  std::vector<WeightRows> rows{};  // NOLINT(*-redundant-member-init)

  i64 size_n() const { return rows.back().place + rows.back().size_n - rows.front().place; }
};

enum class VendorGemm : std::uint8_t {
  wide,     // in the dtype of the output. 8-bit activations are widened for it
  scaled,   // fp8. It applies the scales of tokens and rows, and the bias
  unscaled  // fp8 or int8. The epilogue kernel applies those
};

struct Plan {
  Kind path;  // the kind of its GEMM
  std::string config;
  std::vector<Launch> launches;

  // The vendor's GEMM reads this many rows of weights from scratch memory. Unless it can write to
  // the output, it writes this many columns there too.
  VendorGemm gemm = VendorGemm::wide;
  i64 dense_rows = 0;
  i64 product_columns = 0;

  // Such a plan runs even if its kernels are wrong, in a slower way.
  bool is_last_resort() const { return path == Kind::vendor_gemm && gemm == VendorGemm::wide; }
  std::string label() const;
};

struct PlanSource : Plan {
  std::vector<KernelSource> kernels;
};

// Returns the kernel's index.
std::size_t add_once(std::vector<KernelSource>& kernels, KernelSource kernel);

// The default first, and the vendor's GEMM among them. Tuning adds more configs of each path.
std::vector<PlanSource> emit_plans(const Problem& problem, const Target& target, i64 size_m,
                                   bool tunes);

// The kernels that a first call is likely to load: at that M, or else at any.
std::vector<KernelSource> emit_likely(const Problem& problem, const Target& target,
                                      std::optional<i64> size_m, bool tunes);

// Those of them that run if nothing is timed.
std::vector<KernelSource> emit_defaults(const Problem& problem, const Target& target,
                                        std::optional<i64> size_m);

// Every kernel that the problem may use, at any M, without tuning.
std::vector<KernelSource> emit_all(const Problem& problem, const Target& target);

}  // namespace fpx
