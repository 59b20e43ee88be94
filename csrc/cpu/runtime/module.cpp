// The Python module _fastmc_cpu: picks an instruction set and forwards each call to its kernels.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

#include "common/binding.h"
#include "cpu/runtime/division.h"
#include "cpu/runtime/frozen_views.h"
#include "cpu/runtime/huge_pages.h"
#include "cpu/runtime/kernel_table.h"
#include "cpu/runtime/matrix_unit.h"
#include "cpu/runtime/records.h"
#include "cpu/runtime/scan_code.h"
#include "cpu/runtime/shortcut.h"
#include "cpu/runtime/signature.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/unchanged.h"

namespace py = pybind11;

namespace fastmc {
namespace {

struct InstructionSet {
  const char* name;
  const KernelTable* kernels;
};

// Returns the instruction sets that this processor supports, fastest first.
std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {  // every such processor has F16C
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq")) {
      sets.push_back({"avx512", &avx512::kKernels});
    }
    sets.push_back({"avx2", &avx2::kKernels});
  }
#endif
  sets.push_back({"baseline", &baseline::kKernels});
  return sets;
}

const std::vector<InstructionSet> supported = detect_instruction_sets();
std::atomic<const InstructionSet*> active{&supported[0]};

void use_instruction_set(const std::string& name) {
  std::string names;
  for (const InstructionSet& set : supported) {
    if (name == set.name) return allow_matrix_unit(name == "avx512"), active.store(&set);
    names += std::string(names.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument("the instruction set '" + name + "' is not one that this processor runs: " + names);
}

constexpr const char* kUnitNames[] = {"none", "avx512_bf16", "amx", "amx_in_software"};  // by MatrixUnit

void force_unit(const std::string& name) {
  const auto unit = MatrixUnit(std::find(kUnitNames, std::end(kUnitNames), name) - kUnitNames);
  if (unit != MatrixUnit::kNone && unit != MatrixUnit::kSoftwareTiles && unit != matrix_unit()) {
    throw std::invalid_argument("the matrix unit '" + name + "' is not the one in use");
  }
  force_matrix_unit(unit);
}

PyObject* read_float32_precision = nullptr;  // returns torch.backends.mkldnn.matmul.fp32_precision

// A bfloat16 call may round its products. A float32 one may if torch's setting says so when it runs, as for torch's own
// operators.
template <class Call>
Precision precision_of(Call& call) {
  if constexpr (std::is_same_v<Call, Recurrent>) {
    if (call.may_round) return Precision::kMedium;
  }
  DType dtype = DType::kFrozen;
  call.for_each_field([&](const char*, const auto& field) {
    using Field = std::decay_t<decltype(field)>;
    if constexpr (std::is_same_v<Field, View>) {
      if (dtype == DType::kFrozen) dtype = field.dtype;
    } else if constexpr (std::is_same_v<Field, Autocast>) {
      if (field != Autocast::kOff) dtype = field == Autocast::kBFloat16 ? DType::kBFloat16 : DType::kFloat16;
    }
  });
  if (dtype != DType::kFloat32) return dtype == DType::kBFloat16 ? Precision::kMedium : Precision::kHighest;
  const py::object setting = py::handle(read_float32_precision)();
  const auto is = [&](const char* name) { return PyUnicode_CompareWithASCIIString(setting.ptr(), name) == 0; };
  return is("bf16") ? Precision::kMedium : is("tf32") ? Precision::kHigh : Precision::kHighest;
}

// Defines the Python functions `<op>_forward` and, if the op has one, `<op>_backward`. They read their arguments,
// release the GIL, and call the active instruction set's kernel.
template <class Call>
void bind(py::module_& module, const std::string& op, Kernel<Call> KernelTable::* kernel) {
  module.def((op + "_forward").c_str(), [kernel](py::handle fields, py::handle output_list, py::handle saved_list) {
    HeldMemory held;
    Call call = Reader::call<Call>(fields, &held);
    call.precision = precision_of(call);
    const Tensors outputs = Reader::tensors(output_list), saved = Reader::tensors(saved_list);
    const py::gil_scoped_release without_gil;
    const ServingPace pace(held.has_frozen_weight);
    for (const View& tensor : outputs.at) ask_for_huge_pages(tensor);
    for (const View& tensor : saved.at) ask_for_huge_pages(tensor);
    (active.load()->kernels->*kernel).forward(call, outputs, saved);
  });
  if (!(baseline::kKernels.*kernel).backward) return;
  module.def((op + "_backward").c_str(),
             [kernel](py::handle fields, py::handle saved_list, py::handle grad_output_list, py::handle grad_fields) {
               HeldMemory held;
               Call call = Reader::call<Call>(fields, &held);
               call.precision = precision_of(call);
               const Call grads = Reader::call<Call>(grad_fields);
               const Tensors saved = Reader::tensors(saved_list), grad_outputs = Reader::tensors(grad_output_list);
               const py::gil_scoped_release without_gil;
               (active.load()->kernels->*kernel).backward(call, saved, grad_outputs, grads);
             });
}

}  // namespace
}  // namespace fastmc

PYBIND11_MODULE(_fastmc_cpu, module) {
  using namespace fastmc;
  export_interface<TrilinearSimilarity, BiAttention, GatedGRU, Recurrent, EpisodicMemory, MaskedAttention, VarlenAttn,
                   Dropout, RecurrentCell, CompiledScan, SelfAttention, FrozenLinear, EncoderLayer>(module);
  export_frozen_views(module);
  use_instruction_set(supported[0].name);
  export_signature(module);
  export_unchanged(module);
  export_shortcut(module);
  py::dict slots;
  for (size_t index = 0; const char* name = baseline::kKernels.summarise_cell(index).name; ++index) {
    slots[name] = baseline::kKernels.summarise_cell(index).record_slots;
  }
  module.attr("RECORD_SLOTS") = slots;
  module.attr("RECORD_LINE") = kRecordLine;
  module.def("borrow_threads", &borrow_threads);
  // This lets tests check the policy in division.h. It returns (parts, by_direction, team).
  module.def("divide_recurrence", [](int64_t batch, int64_t directions, int64_t rows, int64_t longest,
                                     int64_t projection, int64_t input_size, int64_t hidden_size) {
    const Division division =
        divide_recurrence({batch, directions, rows, longest, projection, input_size, hidden_size}, 0);
    return py::make_tuple(division.parts, division.by_direction, division.team);
  });
  module.def("read_precision_with", [](py::object function) { read_float32_precision = function.release().ptr(); });
  module.def("matrix_unit", [] { return kUnitNames[int(matrix_unit())]; });
  module.def("force_matrix_unit", &force_unit);
  module.def("counted_products", &counted_products);
  module.attr("PROCESSOR_HAS_AMX") = processor_has_tiles();
  module.def("rounds_recurrence",
             [](int64_t batch, int64_t size) { return terms_for_recurrence(Precision::kMedium, batch, size) > 0; });
  module.def("rounds_attention",
             [](int64_t queries, int64_t keys) { return terms_for_attention(Precision::kMedium, queries, keys) > 0; });
  module.attr("SCAN_OPERATIONS") = py::str(kScanOperationNames).attr("replace")(",", " ").attr("split")();
  module.def("poison_scratch", &Scratch::poison);
  module.def("release_scratch", &Scratch::release_cached);
  module.def("use_instruction_set", &use_instruction_set);
  module.def("instruction_set", [] { return active.load()->name; });
  module.def("instruction_sets", [] {
    py::list names;
    for (const InstructionSet& set : supported) names.append(set.name);
    return names;
  });
  bind(module, "trilinear_similarity", &KernelTable::trilinear_similarity);
  bind(module, "bi_attention", &KernelTable::bi_attention);
  bind(module, "gated_gru", &KernelTable::gated_gru);
  bind(module, "recurrent", &KernelTable::recurrent);
  bind(module, "episodic_memory", &KernelTable::episodic_memory);
  bind(module, "masked_attention", &KernelTable::masked_attention);
  bind(module, "varlen_attn", &KernelTable::varlen_attn);
  bind(module, "dropout", &KernelTable::dropout);
  bind(module, "recurrent_cell", &KernelTable::recurrent_cell);
  bind(module, "scan", &KernelTable::scan);
  bind(module, "frozen_linear", &KernelTable::frozen_linear);
  bind(module, "encoder_layer", &KernelTable::encoder_layer);
  bind(module, "self_attention", &KernelTable::self_attention);
}
