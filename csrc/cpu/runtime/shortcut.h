// Runs a repeated call of a frozen module from its arguments to its results, with no Python code in between.
#pragma once

#include <pybind11/pybind11.h>

namespace fastmc {

// Adds the function `take_shortcut(contents, module, input, state)` to the module. fastmc/nn/shortcuts.py documents it.
void export_shortcut(pybind11::module_& module);

}  // namespace fastmc
