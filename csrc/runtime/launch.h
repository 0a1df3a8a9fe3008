// Launches the kernels whose grid does not follow from one size.
#pragma once

#include "codegen/device/common/arguments.h"
#include "codegen/device/common/requantizing.h"
#include "csrc/runtime/driver.h"

namespace fpx {

// Twice, if it splits K. `scratch` has the schedule's scratch_bytes.
inline void launch_linear(const Driver& driver, const LoadedKernel& kernel, Stream stream,
                          const LinearArguments<kMaxSegments>& arguments, const Schedule& schedule,
                          void* scratch) {
  if (kernel.launch.split_k == 1) {
    driver.launch(kernel, schedule.grid, stream, &arguments);
    return;
  }
  SplitKArguments<kMaxSegments> split{static_cast<float*>(scratch), 0, schedule.whole_tiles,
                                      arguments};
  driver.launch(kernel, schedule.grid, stream, &split);
  split.is_reduction = 1;
  if (schedule.reduction.x > 0) driver.launch(kernel, schedule.reduction, stream, &split);
}

// For the first `weights` of the arguments' rows.
inline void launch_dequantize(const Driver& driver, const LoadedKernel& kernel, Stream stream,
                              const DequantizeArguments<kMaxSegments>& arguments, i64 weights) {
  i64 most_rows = 0;
  for (i64 i = 0; i < weights; ++i) most_rows = larger(most_rows, arguments.rows[i].size_n);
  driver.launch(kernel, {kernel.launch.grid(most_rows).x, weights}, stream, &arguments);
}

inline void launch_requantize(const Driver& driver, const LoadedKernel& kernel, Stream stream,
                              const RequantizeArguments& arguments, i64 weights) {
  i64 most_rows = 1;
  for (i64 i = 0; i < weights; ++i) most_rows = larger(most_rows, arguments.weights[i].size_n);
  const i64 padded_rows = ceil_div(most_rows, kTileN) * kTileN;
  driver.launch(kernel, {kernel.launch.grid(padded_rows).x, weights}, stream, &arguments);
}

}  // namespace fpx
