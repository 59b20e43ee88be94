// Reads a torch tensor's address, sizes and strides without torch's headers and without running Python code.
//
// Torch publishes a table of C functions for this, as part of the DLPack standard. The structs below restate the
// parts of that standard's version 1 that are needed. Their layout is fixed for all of that version.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace fastmc::dlpack {

enum TypeCode : uint8_t { kInt = 0, kFloat = 2, kBFloat = 4, kBool = 6 };
enum DeviceType : int32_t { kCpu = 1, kPinnedCpu = 3 };

// The standard's DLTensor. `sizes` and `strides` belong to the torch tensor, and are valid until Python code next runs.
struct Tensor {
  void* data;
  int32_t device_type, device_index;
  int32_t rank;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t* sizes;
  const int64_t* strides;  // in elements
  uint64_t byte_offset;

  char* address() const { return static_cast<char*>(data) + byte_offset; }

  bool is_on_the_host() const { return device_type == kCpu || device_type == kPinnedCpu; }

  bool empty() const {
    for (int i = 0; i < rank; ++i) {
      if (sizes[i] == 0) return true;
    }
    return false;
  }
};

// The standard's DLPackExchangeAPI, up to the one function that is used: `describe` fills in a Tensor without taking
// ownership of it.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  const ExchangeApi* older;
  void* unused[3];                                // allocation, and the two conversions that transfer ownership
  int (*describe)(void* object, Tensor* result);  // nonzero, with a Python exception set, on failure
};

// The parts of torch that a native module uses. `import_torch` fills them in when the module is loaded.
struct Torch {
  PyTypeObject *tensor_type, *parameter_type;
  const ExchangeApi* api;
  PyTypeObject* frozen_type = nullptr;  // our own FrozenWeight, which Python registers later
};
inline Torch torch;

inline void import_torch() {
  namespace py = pybind11;
  const py::module_ module = py::module_::import("torch");
  const py::object capsule = py::getattr(module.attr("Tensor"), "__dlpack_c_exchange_api__", py::none());
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (api && api->major_version != 1) api = api->older;
  if (!api || !api->describe) {
    PyErr_Clear();
    throw py::import_error("this torch does not offer version 1 of the DLPack exchange API, as 2.11 and later do");
  }
  const auto type = [](py::object object) { return reinterpret_cast<PyTypeObject*>(object.release().ptr()); };
  torch = {type(module.attr("Tensor")), type(module.attr("nn").attr("Parameter")), api};
}

}  // namespace fastmc::dlpack
