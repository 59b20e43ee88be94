#include "cpu/signature.h"

#include <cstring>
#include <string>

#include "common/dlpack.h"

namespace fastmc {
namespace {

constexpr uintptr_t kAlignment = 16;  // of the widest loads on a GPU

PyObject *is_neg_name, *requires_grad_name;

// Writes values one after another. Each starts with a letter for its kind, and a value of any size states that
// size first, so different arguments never give the same bytes.
class Encoder {
 public:
  Encoder() { bytes.reserve(1024); }

  // False if the value is not of a kind that a plan can be keyed on.
  bool add(PyObject* value) {
    PyTypeObject* const type = Py_TYPE(value);
    if (type == dlpack::torch.tensor_type || type == dlpack::torch.parameter_type) return add_tensor(value);
    if (value == Py_None || type == &PyBool_Type) return put(value == Py_None ? 'n' : value == Py_True ? 'y' : 'x');
    if (type == &PyFloat_Type) return put('f', PyFloat_AS_DOUBLE(value));
    if (type == &PyLong_Type) {
      int overflow = 0;
      return put('i', PyLong_AsLongLongAndOverflow(value, &overflow)) && !overflow;
    }
    if (type == &PyUnicode_Type) {
      Py_ssize_t size = 0;
      const char* text = PyUnicode_AsUTF8AndSize(value, &size);
      return text && put('s', int32_t(size)) && put_bytes(text, size);
    }
    if (PyTuple_Check(value)) return add_all(&PyTuple_GET_ITEM(value, 0), PyTuple_GET_SIZE(value));
    return false;
  }

  bool add_all(PyObject* const* values, Py_ssize_t count) {
    if (++depth_ > kMaxDepth) return false;
    put('(', int32_t(count));
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (!add(values[i])) return false;
    }
    --depth_;
    return true;
  }

  std::string bytes;

 private:
  static constexpr int kMaxDepth = 8;

  bool put_bytes(const void* data, size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return true;
  }

  template <class... Parts>
  bool put(const Parts&... parts) {
    return (put_bytes(&parts, sizeof parts) && ...);
  }

  // Takes over the reference. A failed call gives null.
  static PyObject* as_singleton(PyObject* result) {
    Py_XDECREF(result);
    return result == Py_True || result == Py_False ? result : nullptr;
  }

  bool add_tensor(PyObject* value) {
    // Sparse, nested and meta tensors cannot be described. A lazy zero has no memory.
    dlpack::Tensor tensor;
    if (dlpack::torch.api->describe(value, &tensor) || !(tensor.data || tensor.empty())) return false;
    const bool aligned = reinterpret_cast<uintptr_t>(tensor.address()) % kAlignment == 0;
    put('t', int8_t(tensor.device_type), int16_t(tensor.device_index), tensor.type_code, tensor.bits, aligned,
        tensor.rank);
    put_bytes(tensor.sizes, tensor.rank * sizeof(int64_t));
    put_bytes(tensor.strides, tensor.rank * sizeof(int64_t));
    if (tensor.type_code != dlpack::kFloat && tensor.type_code != dlpack::kBFloat) return true;
    PyObject* const requires_grad = as_singleton(PyObject_GetAttr(value, requires_grad_name));
    return requires_grad && put(requires_grad == Py_True) &&
           as_singleton(PyObject_CallMethodNoArgs(value, is_neg_name)) == Py_False;
  }

  int depth_ = 0;
};

// This runs on every call of every op, so it is bound without pybind11's dispatcher.
PyObject* signature(PyObject*, PyObject* const* values, Py_ssize_t count) {
  try {
    Encoder encoder;
    if (encoder.add_all(values, count)) return PyBytes_FromStringAndSize(encoder.bytes.data(), encoder.bytes.size());
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  PyErr_Clear();
  Py_RETURN_NONE;
}

}  // namespace

void export_signature(pybind11::module_& module) {
  is_neg_name = PyUnicode_InternFromString("is_neg");
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
  static PyMethodDef methods[] = {
      {"signature", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(signature)), METH_FASTCALL, nullptr}, {}};
  if (PyModule_AddFunctions(module.ptr(), methods)) throw pybind11::error_already_set();
}

}  // namespace fastmc
