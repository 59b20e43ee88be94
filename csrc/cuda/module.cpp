// The Python module `_fastmc_cuda`. fastmc/backends/cuda is its one caller.
#include "common/binding.h"
#include "cuda/attention.h"

namespace fastmc::gpu {
namespace {

namespace py = pybind11;

// Takes a call's scratch memory from torch, on the query's device. The tensor may be freed before the kernels have run,
// because torch's allocator reuses its memory only for later work on the same stream.
class Workspace {
 public:
  explicit Workspace(py::handle call) : call_(call) {}

  Allocate allocator() {
    return [this](int64_t count) {
      const py::object float32 = py::module_::import("torch").attr("float32");
      tensor_ = call_.attr("query").attr("new_empty")(count, py::arg("dtype") = float32);
      return static_cast<float*>(Reader::tensors(py::make_tuple(tensor_)).at[0].data);
    };
  }

 private:
  py::handle call_;
  py::object tensor_;
};

// Gives the module `<op>_forward` and `<op>_backward`.
template <class Call>
void define_op(py::module_& module, const char* op) {
  const auto forward = [op](py::handle call, py::handle outputs, py::handle saved, const Device& device,
                            uintptr_t stream) {
    Workspace workspace(call);
    attention_forward(Reader::call<Call>(call), Reader::tensors(outputs), Reader::tensors(saved),
                      {device, reinterpret_cast<void*>(stream), op}, workspace.allocator());
  };
  const auto backward = [op](py::handle call, py::handle saved, py::handle output_grads, py::handle grads,
                             const Device& device, uintptr_t stream) {
    Workspace workspace(call);
    attention_backward(Reader::call<Call>(call), Reader::tensors(saved), Reader::tensors(output_grads),
                       Reader::call<Call>(grads), {device, reinterpret_cast<void*>(stream), op}, workspace.allocator());
  };
  module.def((std::string(op) + "_forward").c_str(), forward);
  module.def((std::string(op) + "_backward").c_str(), backward);
}

// Lists (arithmetic, role, width, threads, maximum shared bytes, address) for each kernel, for the tests.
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
                                     kernel.max_shared_bytes, reinterpret_cast<uintptr_t>(kernel.function)));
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
  export_interface<MaskedAttention, VarlenAttn>(module);
  module.attr("ROW_STATISTICS") = sizeof(RowStatistics) / sizeof(float);
  module.attr("RUNTIME_VERSION") = runtime_version();
  module.attr("ARCHITECTURES") = FASTMC_ARCHITECTURES;
  py::class_<Device>(module, "Device", py::module_local())
      .def_readonly("architecture", &Device::architecture)
      .def_readonly("multiprocessors", &Device::multiprocessors);
  module.def("probe", probe);
  module.def("kernels", kernels);
  define_op<MaskedAttention>(module, "masked_attention");
  define_op<VarlenAttn>(module, "varlen_attn");
}

}  // namespace fastmc::gpu
