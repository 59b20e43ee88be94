// Computes a call's signature, the key under which its plan is cached. Calls on every device use it.
#pragma once

#include <pybind11/pybind11.h>

namespace fastmc {

// Returns a new reference to the signature of `values`, or null with a Python exception set.
PyObject* signature_of(PyObject* const* values, Py_ssize_t count);

// Adds `signature` and `coarse_signature` to the module. fastmc/backends/signature.py says what they return.
void export_signature(pybind11::module_& module);

}  // namespace fastmc
