// Loops on torch's CPU threads.
#pragma once

#include <cstdint>

#include "csrc/ops/tensor.h"

namespace fpx::ops {

int thread_count();

using RangeFunction = void (*)(std::int64_t first, std::int64_t end, void* context);

void run_ranges(i64 count, i64 grain, RangeFunction function, void* context);

// Calls body(first, end) on ranges that cover 0 to count. The grain is the least that is worth a
// thread.
template <class Body>
void parallel_for(i64 count, i64 grain, Body body) {
  const auto call = [](std::int64_t first, std::int64_t end, void* context) {
    (*static_cast<Body*>(context))(first, end);
  };
  run_ranges(count, grain, call, &body);
}

}  // namespace fpx::ops
