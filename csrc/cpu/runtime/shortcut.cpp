#include "cpu/runtime/shortcut.h"

#include <stdexcept>

#include "cpu/runtime/signature.h"
#include "cpu/runtime/unchanged.h"

namespace py = pybind11;

namespace fastmc {
namespace {

// The positions of the fields in memo.Contents, shortcuts.Shortcuts and shortcuts.Shortcut.
enum { kOwner, kAttributes, kTables, kShortcuts };
enum { kSettings, kOrdinaryWeights, kBySignature };
enum { kFields, kPositions, kOutputs, kAllocate, kForward };

PyObject* item(py::handle tuple, Py_ssize_t index) {
  PyObject* const value = PyTuple_GetItem(tuple.ptr(), index);
  if (!value) throw py::error_already_set();
  return value;
}

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Returns a tuple of function(x) for each x in `tuple`.
template <class Function>
py::tuple map(py::handle tuple, Function function) {
  const Py_ssize_t count = PyTuple_Size(tuple.ptr());
  if (count < 0) throw py::error_already_set();
  py::tuple results(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyTuple_SET_ITEM(results.ptr(), i, function(PyTuple_GET_ITEM(tuple.ptr(), i)).release().ptr());
  }
  return results;
}

py::object run(py::handle shortcut, PyObject* input, PyObject* state) {
  const py::object fields = owned(PySequence_List(item(shortcut, kFields)));
  const auto fill = [&](Py_ssize_t index, PyObject* value) {
    const Py_ssize_t position = PyLong_AsSsize_t(item(item(shortcut, kPositions), index));
    if (PyList_SetItem(fields.ptr(), position, Py_NewRef(value))) throw py::error_already_set();
  };
  fill(0, input);
  if (!PyTuple_Check(state)) fill(1, state);
  for (Py_ssize_t i = 0; PyTuple_Check(state) && i < PyTuple_GET_SIZE(state); ++i) fill(1 + i, item(state, i));
  py::tuple outputs = map(item(shortcut, kOutputs), [&](PyObject* layout) {
    return owned(PyObject_CallObject(item(shortcut, kAllocate), layout));
  });
  const py::tuple nothing_saved(0);
  PyObject* const arguments[] = {fields.ptr(), outputs.ptr(), nothing_saved.ptr()};
  owned(PyObject_Vectorcall(item(shortcut, kForward), arguments, 3, nullptr));
  return std::move(outputs);
}

py::object take(py::handle contents, PyObject* module, PyObject* input, PyObject* state) {
  if (item(contents, kOwner) != module || !is_unchanged(item(contents, kAttributes), item(contents, kTables))) {
    return py::none();
  }
  const py::handle shortcuts = item(contents, kShortcuts);
  const py::tuple settings =
      map(item(shortcuts, kSettings), [](PyObject* read) { return owned(PyObject_CallNoArgs(read)); });
  PyObject* const values[] = {input, state, item(shortcuts, kOrdinaryWeights), settings.ptr()};
  const py::object key = owned(signature_of(values, 4));
  // The reference keeps the shortcut alive while its kernel runs without the GIL.
  const auto shortcut = py::reinterpret_borrow<py::object>(PyDict_GetItem(item(shortcuts, kBySignature), key.ptr()));
  return shortcut ? run(shortcut, input, state) : py::none();
}

// This is bound without pybind11's dispatcher, which would add to every step.
PyObject* take_shortcut(PyObject*, PyObject* const* values, Py_ssize_t count) {
  if (count != 4) return PyErr_Format(PyExc_TypeError, "take_shortcut takes four arguments");
  try {
    return take(values[0], values[1], values[2], values[3]).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception&) {  // pybind11 could not allocate a tuple
    return PyErr_NoMemory();
  }
}

}  // namespace

void export_shortcut(py::module_& module) {
  static PyMethodDef methods[] = {
      {"take_shortcut", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(take_shortcut)), METH_FASTCALL, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), methods)) throw py::error_already_set();
}

}  // namespace fastmc
