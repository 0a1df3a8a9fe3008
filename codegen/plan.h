// A plan is one way to run a problem: a list of launches, and the scratch memory that they share.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "codegen/choice.h"

namespace fpx {

struct Launch {
  Kind kind;
  std::size_t segment = 0;  // the weight that it works on. A fused kernel takes them all
  std::size_t kernel = 0;   // among the plan's. The vendor's GEMM has none
};

struct Plan {
  Kind path;           // the kind of its GEMM
  std::string config;  // of a fused kernel
  std::vector<Launch> launches;
  // The scratch memory is this many bytes, and then that many for each token.
  i64 scratch_bytes = 0;
  i64 scratch_token_bytes = 0;

  std::string label() const;
};

struct PlanSource : Plan {
  std::vector<KernelSource> kernels;
};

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
