// Lets Python describe its frozen weights to the kernels.
#pragma once

#include <pybind11/pybind11.h>

namespace fastmc {

// Adds the functions `register_frozen_type` and `frozen_view` to the module. fastmc/weights/frozen.py calls them.
void export_frozen_views(pybind11::module_& module);

}  // namespace fastmc
