// Limits what timing adds to a process: the compiles, checks and runs of plans beside the default.
#pragma once

#include "codegen/target.h"

namespace fpx {

// Whether a first use times the target's paths, under FPX_TIMING.
bool times_paths(const Target& target);

// Until no more work may start: a compile, or anything else. Infinite with FPX_TIMING=1.
double seconds_left_to_compile();
double seconds_left_to_time();

void spend_on_timing(double seconds);

// Tells the user that timing goes on, if it has taken some seconds since it last did.
void show_timing_progress();

// Once in a process.
void warn_that_time_is_up();

}  // namespace fpx
