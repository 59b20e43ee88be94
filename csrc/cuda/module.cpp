// The Python module `_fastmc_cuda`. fastmc/backends/cuda is its one caller.
#include "common/binding.h"
#include "cuda/attention.h"

namespace fastmc::gpu {
namespace {

namespace py = pybind11;

// `new_workspace(count)` gives a float32 tensor. Torch's allocator keeps its memory for the stream's work
// after `owner` lets go of it.
Allocate allocator(const py::function& new_workspace, py::object& owner) {
  return [&](int64_t count) {
    owner = new_workspace(count);
    return reinterpret_cast<float*>(owner.attr("data_ptr")().cast<uintptr_t>());
  };
}

void forward(const py::list& call, const py::list& outputs, const py::list& saved, const py::function& new_workspace,
             const Device& device, uintptr_t stream) {
  py::object workspace;
  attention_forward(Reader::call<MaskedAttention>(call), Reader::tensors(outputs), Reader::tensors(saved),
                    {device, reinterpret_cast<void*>(stream)}, allocator(new_workspace, workspace));
}

void backward(const py::list& call, const py::list& saved, const py::list& output_grads, const py::list& grads,
              const py::function& new_workspace, const Device& device, uintptr_t stream) {
  py::object workspace;
  attention_backward(Reader::call<MaskedAttention>(call), Reader::tensors(saved), Reader::tensors(output_grads),
                     Reader::call<MaskedAttention>(grads), {device, reinterpret_cast<void*>(stream)},
                     allocator(new_workspace, workspace));
}

// (arithmetic, role, width, threads, most shared bytes, address) for each kernel in the tables.
py::list kernels() {
  constexpr const char* kRoleNames[kRoleCount] = {"forward",         "query_grad",    "key_grad", "tall_forward",
                                                  "tall_query_grad", "tall_key_grad", "decode"};
  py::list result;
  auto add = [&](const char* arithmetic, const KernelTable& table) {
    for (int index = 0; index < kWidthCount; ++index) {
      for (int role = 0; role < kRoleCount; ++role) {
        const Kernel& kernel = table[index][role];
        if (!kernel.function) continue;
        result.append(py::make_tuple(arithmetic, kRoleNames[role], kWidths[index], kernel.threads,
                                     kernel.most_shared_bytes, reinterpret_cast<uintptr_t>(kernel.function)));
      }
    }
  };
  add("float16", float16_kernels());
  add("bfloat16", bfloat16_kernels());
  add("fma", fma_kernels());
  return result;
}

}  // namespace

PYBIND11_MODULE(_fastmc_cuda, module) {
  module.attr("INTERFACE_VERSION") = kInterfaceVersion;
  module.attr("RUNTIME_VERSION") = runtime_version();
  module.attr("ARCHITECTURES") = FASTMC_ARCHITECTURES;
  py::class_<Device>(module, "Device", py::module_local())
      .def_readonly("architecture", &Device::architecture)
      .def_readonly("multiprocessors", &Device::multiprocessors);
  module.def("probe", probe);
  module.def("kernels", kernels);
  module.def("masked_attention_forward", forward);
  module.def("masked_attention_backward", backward);
}

}  // namespace fastmc::gpu
