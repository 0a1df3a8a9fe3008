// The part of _core that talks to a GPU.
#pragma once

#include <pybind11/pybind11.h>

namespace fpx {

void bind_devices(pybind11::module_& module);

}  // namespace fpx
