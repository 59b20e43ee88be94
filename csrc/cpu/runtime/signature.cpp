#include "cpu/runtime/signature.h"

#include <cstring>
#include <string>

#include "common/binding.h"
#include "common/frozen_weight.h"

namespace fastmc {
namespace {

constexpr uintptr_t kAlignment = 16;  // bytes in the largest vector load of a GPU kernel

// These are Tensor.is_neg and Tensor.requires_grad, looked up once to save an attribute lookup for every tensor.
PyObject *is_neg_method, *requires_grad_property;

// Serialises Python values into bytes. Each value starts with a letter for its type, and a value of variable size
// states that size first, so different arguments never give the same bytes.
class Encoder {
 public:
  // Appends a value. Returns false if a signature cannot represent it.
  bool add(PyObject* value) {
    PyTypeObject* const type = Py_TYPE(value);
    if (type == dlpack::torch.tensor_type || type == dlpack::torch.parameter_type) return add_tensor(value);
    if (type == dlpack::torch.frozen_type) return add_frozen(value);
    if (value == Py_None || type == &PyBool_Type) return put(value == Py_None ? 'n' : value == Py_True ? 'y' : 'x');
    if (type == &PyFloat_Type) return put('f', PyFloat_AS_DOUBLE(value));
    if (type == &PyLong_Type) {
      int overflow = 0;
      return put('i', rounded(PyLong_AsLongLongAndOverflow(value, &overflow), 0)) && !overflow;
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

  // Appends a call whose field i has lengths in the dimensions given by the bits of lengths[i].
  bool add_coarsely(PyObject* call, PyObject* lengths) {
    if (!PyTuple_Check(call) || !PyBytes_Check(lengths) || PyBytes_GET_SIZE(lengths) != PyTuple_GET_SIZE(call)) {
      return false;
    }
    is_coarse_ = true;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(call); ++i) {
      length_bits_ = PyBytes_AS_STRING(lengths)[i];
      if (!add(PyTuple_GET_ITEM(call, i))) return false;
    }
    length_bits_ = 0;
    return true;
  }

  PyObject* to_bytes() const { return PyBytes_FromStringAndSize(data_, size_); }

 private:
  static constexpr int kMaxDepth = 8;

  // Rounds a length up to a power of two. Any other size stays as it is.
  int64_t rounded(int64_t size, int dim) const {
    const bool is_length = dim < 8 && length_bits_ >> dim & 1;
    return is_length && size > 1 && size < int64_t(1) << 62 ? int64_t(1) << (64 - __builtin_clzll(size - 1)) : size;
  }

  bool put_bytes(const void* data, size_t size) {
    if (size_ + size > capacity_) grow(2 * (size_ + size));
    std::memcpy(data_ + size_, data, size);
    size_ += size;
    return true;
  }

  __attribute__((noinline)) void grow(size_t capacity) {
    std::string larger(capacity, 0);
    std::memcpy(larger.data(), data_, size_);
    heap_buffer_ = std::move(larger);
    data_ = heap_buffer_.data(), capacity_ = capacity;
  }

  template <class... Parts>
  bool put(const Parts&... parts) {
    return (put_bytes(&parts, sizeof parts) && ...);
  }

  // Consumes the reference to a Python call's result. Returns Py_True or Py_False, or null if the call failed.
  static PyObject* consume_bool(PyObject* result) {
    Py_XDECREF(result);
    return result == Py_True || result == Py_False ? result : nullptr;
  }

  bool add_frozen(PyObject* value) {
    pybind11::object capsule;
    const View& view = frozen_view(value, capsule);
    return put('w', static_cast<const FrozenWeight*>(view.data)->dtype, view.size[0], view.size[1]);
  }

  bool add_tensor(PyObject* value) {
    // Sparse, nested and meta tensors cannot be described. A lazy zero has no memory.
    dlpack::Tensor tensor;
    if (dlpack::torch.api->describe(value, &tensor) || !(tensor.data || tensor.empty())) return false;
    const bool aligned = is_coarse_ || reinterpret_cast<uintptr_t>(tensor.address()) % kAlignment == 0;
    put('t', int8_t(tensor.device_type), int16_t(tensor.device_index), tensor.type_code, tensor.bits, aligned,
        tensor.rank);
    for (int i = 0; i < tensor.rank; ++i) {
      put(rounded(tensor.sizes[i], i), is_coarse_ ? int64_t(tensor.strides[i] != 0) : tensor.strides[i]);
    }
    if (tensor.type_code != dlpack::kFloat && tensor.type_code != dlpack::kBFloat) return true;
    PyObject* const requires_grad =
        consume_bool(Py_TYPE(requires_grad_property)->tp_descr_get(requires_grad_property, value, nullptr));
    return requires_grad && put(requires_grad == Py_True) &&
           consume_bool(PyObject_Vectorcall(is_neg_method, &value, 1, nullptr)) == Py_False;
  }

  int depth_ = 0;
  bool is_coarse_ = false;
  uint8_t length_bits_ = 0;  // of the field that is being added
  char inline_buffer_[2048];
  std::string heap_buffer_;  // replaces `inline_buffer_` for a call with very many tensors
  char* data_ = inline_buffer_;
  size_t size_ = 0, capacity_ = sizeof inline_buffer_;
};

// Returns the bytes that write(encoder) has appended, or None if it returned false.
template <class Write>
PyObject* encode(Write write) {
  try {
    Encoder encoder;
    if (write(encoder)) return encoder.to_bytes();
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (pybind11::error_already_set& error) {
    error.restore();
  }
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  PyErr_Clear();
  Py_RETURN_NONE;
}

// These run on every call of an op, so they are bound without pybind11's dispatcher.
PyObject* signature(PyObject*, PyObject* const* values, Py_ssize_t count) { return signature_of(values, count); }

PyObject* coarse_signature(PyObject*, PyObject* const* values, Py_ssize_t count) {
  return encode([&](Encoder& encoder) {
    return count >= 2 && encoder.add_coarsely(values[0], values[1]) && encoder.add_all(values + 2, count - 2);
  });
}

}  // namespace

PyObject* signature_of(PyObject* const* values, Py_ssize_t count) {
  return encode([&](Encoder& encoder) { return encoder.add_all(values, count); });
}

void export_signature(pybind11::module_& module) {
  const pybind11::handle tensor_class(reinterpret_cast<PyObject*>(dlpack::torch.tensor_type));
  is_neg_method = pybind11::getattr(tensor_class, "is_neg").release().ptr();
  requires_grad_property = pybind11::getattr(tensor_class, "requires_grad").release().ptr();
  static PyMethodDef methods[] = {
      {"signature", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(signature)), METH_FASTCALL, nullptr},
      {"coarse_signature", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(coarse_signature)), METH_FASTCALL,
       nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), methods)) throw pybind11::error_already_set();
}

}  // namespace fastmc
