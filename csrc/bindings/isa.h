// The part of the module that analyses AMD code objects.
#pragma once

#include <pybind11/pybind11.h>

namespace fpx {

void bind_isa(pybind11::module_& module);

}  // namespace fpx
