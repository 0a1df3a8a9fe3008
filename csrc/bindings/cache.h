// The part of the module that compiles kernels and keeps them.
#pragma once

#include <pybind11/pybind11.h>

namespace fpx {

void bind_cache(pybind11::module_& module);

}  // namespace fpx
