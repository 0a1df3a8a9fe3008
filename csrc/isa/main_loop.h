// Finds the loop that loads weights and multiplies them, and says what one pass of it costs.
#pragma once

#include <optional>
#include <string_view>

#include "codegen/target.h"

namespace fpx::isa {

struct MainLoop {
  // Operations by kind. A v_dual pair is two.
  int matrix = 0;  // with dot products
  int vector = 0;
  int lds = 0;
  int global = 0;
  int scalar = 0;
  int waits = 0;  // with hints

  int multiplies = 0;  // the matrix operations, and the float32 multiply-adds among the vector ones

  // A model. A matrix instruction takes MatrixUnit::cycles, and a wait or a hint nothing. Any other
  // instruction, a dot product or a v_dual pair too, takes 1 cycle in wave32 and 4 in wave64.
  double issue_cycles = 0;
  double matrix_cycles = 0;

  // A weight is what reaches a multiply from global memory through registers alone, which takes in
  // block scales. Activations go through LDS.
  int weight_loads = 0;
  int weight_bytes = 0;  // of a lane
  int narrowest_weight_load = 0;
  // The fewest multiplies that come between a load of weights and the wait that ends it.
  int multiplies_in_flight = 0;

  double matrix_share() const { return matrix_cycles / issue_cycles; }
};

// Nothing for a conversion, or where K is so short that the loop was unrolled.
std::optional<MainLoop> find_main_loop(const Target& target, std::string_view listing);

}  // namespace fpx::isa
