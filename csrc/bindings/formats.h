// The formats, and the description of a weight that is read in place.
#pragma once

#include <pybind11/pybind11.h>

namespace fpx {

void bind_formats(pybind11::module_& module);

}  // namespace fpx
