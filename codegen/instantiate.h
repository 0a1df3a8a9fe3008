// Writes a kernel's source: the headers that it needs, then a short instantiation.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "codegen/kernel_source.h"

namespace fpx {

struct Template {
  Kind kind;
  std::string_view header;

  std::string arguments;
  std::string members;
  const MatrixUnit* unit = nullptr;
  int resident_blocks = 0;  // that the compiler must leave room for
  int cluster_blocks = 1;
  bool rounds_weights = false;
  bool has_pair_table = false;
  std::vector<std::string_view> parts{};  // NOLINT(*-member-init): headers that its members name
};

KernelSource instantiate(const Template& kernel, const Problem& problem, const Target& target,
                         int threads);

// The members of a kernel that applies the problem's epilogue.
std::string output_members(const Problem& problem);

// These add to the source's properties.
void describe_input(KernelSource& source);
void describe_norm(KernelSource& source);
void describe_epilogue(KernelSource& source);

}  // namespace fpx
