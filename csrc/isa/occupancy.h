// How many waves of a kernel an AMD GPU holds at once.
#pragma once

#include <optional>
#include <string_view>

#include "codegen/target.h"
#include "csrc/isa/resources.h"

namespace fpx::isa {

struct Occupancy {
  double waves;    // of a SIMD, on average: a compute unit holds whole blocks on its four
  int most_waves;  // that a SIMD holds of any kernel
  std::string_view limit;
};

// Nothing for a processor whose register file is not known here.
std::optional<Occupancy> find_occupancy(const Target& target, const Resources& resources,
                                        int threads, int dynamic_lds_bytes);

}  // namespace fpx::isa
