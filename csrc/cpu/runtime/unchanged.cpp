#include "cpu/runtime/unchanged.h"

#include <algorithm>

namespace fastmc {
namespace {

bool is_tuple(PyObject* value, Py_ssize_t size) { return PyTuple_Check(value) && PyTuple_GET_SIZE(value) == size; }

// `place` is (owner, name, value). A bound method is a new object each time, so the values are compared for equality.
bool has_attribute(PyObject* place) {
  if (!is_tuple(place, 3)) return false;
  PyObject* const now = PyObject_GetAttr(PyTuple_GET_ITEM(place, 0), PyTuple_GET_ITEM(place, 1));
  const bool is_same = now && PyObject_RichCompareBool(now, PyTuple_GET_ITEM(place, 2), Py_EQ) == 1;
  Py_XDECREF(now);
  if (!is_same) PyErr_Clear();
  return is_same;
}

// `pair` is a list and a tuple of its items, or a dict and a tuple of its keys and values in turn.
bool has_items(PyObject* pair) {
  if (!is_tuple(pair, 2)) return false;
  PyObject *const table = PyTuple_GET_ITEM(pair, 0), *const items = PyTuple_GET_ITEM(pair, 1), *key, *value;
  if (PyList_Check(table)) {
    PyObject** const now = PySequence_Fast_ITEMS(table);
    return is_tuple(items, PyList_GET_SIZE(table)) &&
           std::equal(now, now + PyList_GET_SIZE(table), PySequence_Fast_ITEMS(items));
  }
  if (!PyDict_Check(table) || !is_tuple(items, 2 * PyDict_GET_SIZE(table))) return false;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(table, &position, &key, &value); i += 2) {
    if (key != PyTuple_GET_ITEM(items, i) || value != PyTuple_GET_ITEM(items, i + 1)) return false;
  }
  return true;
}

bool all_of(PyObject* tuple, bool (*holds)(PyObject*)) {
  if (!PyTuple_Check(tuple)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
    if (!holds(PyTuple_GET_ITEM(tuple, i))) return false;
  }
  return true;
}

// This is bound without pybind11's dispatcher, which would take longer than most checks.
PyObject* unchanged(PyObject*, PyObject* const* values, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "unchanged takes two tuples");
  return PyBool_FromLong(is_unchanged(values[0], values[1]));
}

}  // namespace

bool is_unchanged(PyObject* attributes, PyObject* tables) {
  return all_of(attributes, has_attribute) && all_of(tables, has_items);
}

void export_unchanged(pybind11::module_& module) {
  static PyMethodDef methods[] = {
      {"unchanged", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(unchanged)), METH_FASTCALL, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), methods)) throw pybind11::error_already_set();
}

}  // namespace fastmc
