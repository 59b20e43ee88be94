// The key under which a call's plan is cached, on every device.
#pragma once

#include <pybind11/pybind11.h>

namespace fastmc {

// Adds `signature(*values)` to the module. fastmc/backends/signature.py says what it returns.
void export_signature(pybind11::module_& module);

}  // namespace fastmc
