// Checks that some Python objects are as they were. Every call of a patched or frozen module does this, to find out
// whether its user has replaced any code or weight.
#pragma once

#include <pybind11/pybind11.h>

namespace fastmc {

// fastmc/watching.py documents the arguments.
bool is_unchanged(PyObject* attributes, PyObject* tables);

// Adds the same to the module, as `unchanged(attributes, tables)`.
void export_unchanged(pybind11::module_& module);

}  // namespace fastmc
