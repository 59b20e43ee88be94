// Reads the lists that fastmc/backends/native.py builds into the structs of calls.h.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "common/calls.h"

namespace fastmc {

// Raise this, and its twin in native.py, whenever what crosses the boundary changes.
constexpr int kInterfaceVersion = 1;

// None leaves a field at its default, which for a view is absent.
class Reader {
 public:
  template <class Call>
  static Call call(const pybind11::list& values) {
    Call result;
    Reader reader(values);
    result.fields([&](auto&... field) { (reader.next(field), ...); });
    require(reader.position_ == values.size(), "too many fields");
    return result;
  }

  static Tensors tensors(const pybind11::list& values) {
    require(values.size() <= Tensors::kCapacity, "too many tensors");
    Tensors result;
    Reader reader(values);
    for (size_t i = 0; i < values.size(); ++i) reader.next(result.at[i]);
    return result;
  }

 private:
  explicit Reader(const pybind11::list& values) : values_(values) {}

  static void require(bool condition, const char* problem) {
    if (!condition) throw std::invalid_argument(std::string("fastmc: malformed native call: ") + problem);
  }

  template <class Field>
  void next(Field& field) {
    require(position_ < values_.size(), "too few fields");
    const pybind11::handle value = PyList_GET_ITEM(values_.ptr(), position_++);
    if (!value.is_none()) read(value, field);
  }

  void next(CellWeights& weights) {
    for (View* view : {&weights.weight_ih, &weights.weight_hh, &weights.bias_ih, &weights.bias_hh}) next(*view);
  }

  static int64_t integer(PyObject* tuple, Py_ssize_t index) {
    const int64_t value = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, index));
    if (value == -1 && PyErr_Occurred()) throw pybind11::error_already_set();
    return value;
  }

  static void read(pybind11::handle value, View& view) {
    require(PyTuple_Check(value.ptr()) && PyTuple_GET_SIZE(value.ptr()) == 4, "expected a view");
    PyObject* sizes = PyTuple_GET_ITEM(value.ptr(), 2);
    PyObject* strides = PyTuple_GET_ITEM(value.ptr(), 3);
    require(PyTuple_Check(sizes) && PyTuple_Check(strides), "expected sizes and strides");
    const Py_ssize_t rank = PyTuple_GET_SIZE(sizes);
    require(rank >= 1 && rank <= kMaxRank && PyTuple_GET_SIZE(strides) == rank, "unsupported rank");
    const int64_t dtype = integer(value.ptr(), 1);
    require(dtype >= 0 && dtype <= int64_t(DType::kInt64), "unknown dtype");
    view.data = reinterpret_cast<void*>(integer(value.ptr(), 0));
    view.dtype = DType(dtype);
    view.rank = int32_t(rank);
    bool empty = false;
    for (int i = 0; i < rank; ++i) {
      view.size[i] = integer(sizes, i);
      view.stride[i] = integer(strides, i);
      empty |= view.size[i] == 0;
    }
    require(view.data || empty, "a tensor has no memory");
  }

  static int index_of(pybind11::handle value, std::initializer_list<const char*> names) {
    require(PyUnicode_Check(value.ptr()), "expected an option's name");
    int index = 0;
    for (const char* name : names) {
      if (PyUnicode_CompareWithASCIIString(value.ptr(), name) == 0) return index;
      ++index;
    }
    throw std::invalid_argument("fastmc: unknown option " + value.cast<std::string>());
  }

  static void read(pybind11::handle value, bool& flag) { flag = value.cast<bool>(); }
  static void read(pybind11::handle value, int64_t& number) { number = value.cast<int64_t>(); }
  static void read(pybind11::handle value, double& number) { number = value.cast<double>(); }
  static void read(pybind11::handle value, BiAttentionMode& mode) {
    mode = BiAttentionMode(index_of(value, {"max", "coattention"}));
  }
  static void read(pybind11::handle value, Cell& cell) {
    cell = Cell(index_of(value, {"dmn", "agru", "augru", "gru", "lstm"}));
  }
  static void read(pybind11::handle value, Causal& causal) {
    causal = Causal(index_of(value, {"none", "top_left", "bottom_right"}));
  }

  const pybind11::list& values_;
  size_t position_ = 0;
};

}  // namespace fastmc
