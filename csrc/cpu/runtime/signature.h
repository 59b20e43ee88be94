// Computes a call's signature, the key under which its plan is cached. Calls on every device use it.
#pragma once

#include <pybind11/pybind11.h>

namespace fastmc {

// Adds `signature(*values)` to the module. fastmc/backends/signature.py says what it returns.
void export_signature(pybind11::module_& module);

}  // namespace fastmc
