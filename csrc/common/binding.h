// The boundary between Python and both native modules. It reads Python's calls and tensors into the structs of calls.h,
// and describes those structs to Python, which compares them with its own when it loads a module.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>
#include <iterator>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "common/calls.h"
#include "common/dlpack.h"

namespace fastmc {

// Increase this, and INTERFACE_VERSION in fastmc/backends/native.py, when a module's functions change. A change to a
// call's fields needs no new version, because the fields are compared one by one.
constexpr int kInterfaceVersion = 3;

// Returns the view of a FrozenWeight in Python, and sets `capsule` to the object that keeps its memory alive.
inline const View& frozen_view(PyObject* weight, pybind11::object& capsule) {
  static PyObject* const name = PyUnicode_InternFromString("_native");
  capsule = pybind11::reinterpret_steal<pybind11::object>(PyObject_GetAttr(weight, name));
  const void* view = capsule ? PyCapsule_GetPointer(capsule.ptr(), nullptr) : nullptr;
  if (!view) throw pybind11::error_already_set();
  return *static_cast<const View*>(view);
}

// Keeps the memory of a call's tensors alive. A reference to a tensor is not enough: while a kernel runs without the
// GIL, another thread may assign to the tensor's `data`, which frees its old memory.
class HeldMemory {
 public:
  HeldMemory() { storages_.reserve(16); }

  void hold_frozen(pybind11::object weight) {
    storages_.push_back(std::move(weight));
    has_frozen_weight = true;
  }

  void hold(pybind11::handle tensor) {
    static PyObject* const name = PyUnicode_InternFromString("untyped_storage");
    PyObject* const storage = PyObject_CallMethodNoArgs(tensor.ptr(), name);
    if (!storage) throw pybind11::error_already_set();
    storages_.push_back(pybind11::reinterpret_steal<pybind11::object>(storage));
  }

  bool has_frozen_weight = false;

 private:
  std::vector<pybind11::object> storages_;
};

// Converts the items of a Python tuple or list, in order. None leaves a field at its default, which for a View means
// that the tensor is absent.
class Reader {
 public:
  // Reads one of the named tuples in calls.py. With `held`, its tensors must be on the CPU, and their memory is held.
  template <class Call>
  static Call call(pybind11::handle values, HeldMemory* held = nullptr) {
    Call result;
    Reader reader(values, held);
    result.for_each_field([&](const char*, auto& field) { reader.read_next(field); });
    require(reader.position_ == reader.count_, "too many fields");
    return result;
  }

  // Reads a list or tuple of tensors, any of which may be None.
  static Tensors tensors(pybind11::handle values) {
    Tensors result;
    Reader reader(values);
    require(reader.count_ <= Tensors::kCapacity, "too many tensors");
    for (Py_ssize_t i = 0; i < reader.count_; ++i) reader.read_next(result.at[i]);
    return result;
  }

 private:
  explicit Reader(pybind11::handle values, HeldMemory* held = nullptr) : held_(held) {
    require(PyTuple_Check(values.ptr()) || PyList_Check(values.ptr()), "expected a tuple or a list");
    values_ = PySequence_Fast_ITEMS(values.ptr());
    count_ = PySequence_Fast_GET_SIZE(values.ptr());
  }

  static void require(bool condition, const char* problem) {
    if (!condition) throw std::invalid_argument(std::string("fastmc: malformed native call: ") + problem);
  }

  template <class Field>
  void read_next(Field& field) {
    require(position_ < count_, "too few fields");
    const pybind11::handle value = values_[position_++];
    if (!value.is_none()) read(value, field);
  }

  static DType dtype_of(const dlpack::Tensor& tensor) {
    const auto is = [&](dlpack::TypeCode code, int bits) { return tensor.type_code == code && tensor.bits == bits; };
    if (is(dlpack::kFloat, 32)) return DType::kFloat32;
    if (is(dlpack::kFloat, 16)) return DType::kFloat16;
    if (is(dlpack::kBFloat, 16)) return DType::kBFloat16;
    if (is(dlpack::kBool, 8)) return DType::kBool;
    if (is(dlpack::kInt, 32)) return DType::kInt32;
    require(is(dlpack::kInt, 64), "unknown dtype");
    return DType::kInt64;
  }

  void read_frozen(pybind11::handle value, View& view) {
    pybind11::object capsule;
    view = frozen_view(value.ptr(), capsule);
    held_->hold_frozen(std::move(capsule));
  }

  void read(pybind11::handle value, View& view) {
    if (held_ && Py_TYPE(value.ptr()) == dlpack::torch.frozen_type) return read_frozen(value, view);
    require(PyObject_TypeCheck(value.ptr(), dlpack::torch.tensor_type), "expected a tensor");
    if (held_) held_->hold(value);
    dlpack::Tensor tensor;
    if (dlpack::torch.api->describe(value.ptr(), &tensor)) throw pybind11::error_already_set();
    require(!held_ || tensor.is_on_the_host(), "a tensor has left the CPU");
    require(tensor.rank >= 1 && tensor.rank <= kMaxRank, "unsupported rank");
    require(tensor.data || tensor.empty(), "a tensor has no memory");
    view.data = tensor.empty() ? nullptr : tensor.address();
    view.dtype = dtype_of(tensor);
    view.rank = tensor.rank;
    for (int i = 0; i < tensor.rank; ++i) {
      view.size[i] = tensor.sizes[i];
      view.stride[i] = tensor.strides[i];
    }
  }

  void read(pybind11::handle value, std::vector<View>& views) {
    Reader reader(value, held_);
    views.resize(reader.count_);
    for (View& view : views) reader.read_next(view);
  }

  static void read(pybind11::handle value, Name& name) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
    if (!text) throw pybind11::error_already_set();
    require(size_t(size) < sizeof name.text, "a name is too long");
    std::memcpy(name.text, text, size + 1);
  }

  template <class Option>
  static void read(pybind11::handle value, Option& option) {
    if constexpr (std::is_enum_v<Option>) {
      require(PyUnicode_Check(value.ptr()), "expected an option's name");
      const auto& names = names_of(option);
      size_t index = 0;
      while (index < std::size(names) && PyUnicode_CompareWithASCIIString(value.ptr(), names[index]) != 0) ++index;
      if (index == std::size(names)) throw std::invalid_argument("fastmc: unknown option " + value.cast<std::string>());
      option = Option(index);
    } else {
      option = value.cast<Option>();
    }
  }

  HeldMemory* held_;
  PyObject** values_;
  Py_ssize_t count_, position_ = 0;
};

// Returns the name of a field's Python type or, for an enum, the tuple of strings that it accepts.
template <class Field>
pybind11::object python_type(const Field& field) {
  if constexpr (std::is_enum_v<Field>) {
    pybind11::list names;
    for (const char* name : names_of(field)) names.append(name);
    return pybind11::tuple(names);
  } else {
    return pybind11::str(std::is_same_v<Field, View>                ? "Tensor"
                         : std::is_same_v<Field, std::vector<View>> ? "tuple"
                         : std::is_same_v<Field, Name>              ? "str"
                         : std::is_same_v<Field, bool>              ? "bool"
                         : std::is_same_v<Field, double>            ? "float"
                                                                    : "int");
  }
}

// Adds the two attributes that native.py checks: INTERFACE_VERSION, and CALLS, which maps the name of each call to the
// names and types of its fields.
template <class... Calls>
void export_interface(pybind11::module_& module) {
  dlpack::import_torch();
  pybind11::dict calls;
  const auto describe = [&](auto call) {
    pybind11::list fields;
    call.for_each_field(
        [&](const char* name, const auto& field) { fields.append(pybind11::make_tuple(name, python_type(field))); });
    calls[call.kName] = fields;
  };
  (describe(Calls()), ...);
  module.attr("CALLS") = calls;
  module.attr("INTERFACE_VERSION") = kInterfaceVersion;
}

}  // namespace fastmc
