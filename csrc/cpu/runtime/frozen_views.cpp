#include "cpu/runtime/frozen_views.h"

#include <memory>

#include "common/binding.h"
#include "common/frozen_weight.h"

namespace py = pybind11;

namespace fastmc {
namespace {

// What a capsule owns. It points at `view`, and has the whole as its context.
struct Owner {
  View view;
  FrozenWeight weight;
  py::object parts;  // which hold the memory
};

// Each of `parts` is (first row, rows, first column, columns, strips, column scales). The view has `rows` rows of the
// whole weight, from `first_row`.
py::object make_view(int format, int dtype, py::tuple parts, int64_t first_row, int64_t rows, int64_t columns) {
  auto owner = std::make_unique<Owner>(Owner{{}, {WeightFormat(format), dtype, {}}, parts});
  for (const py::handle item : parts) {
    const auto part = item.cast<py::tuple>();
    const auto number = [&](int index) { return part[index].cast<int64_t>(); };
    const Tensors tensors = Reader::tensors(py::make_tuple(part[4], part[5]));
    const View &strips = tensors.at[0], &column_scales = tensors.at[1];
    owner->weight.parts.push_back({number(0), number(1), number(2), number(3), static_cast<float*>(strips.data),
                                   strips.stride[0], static_cast<float*>(column_scales.data)});
  }
  owner->view = {&owner->weight, DType::kFrozen, 2, {rows, columns, first_row, 0}, {}};
  const auto destroy = [](PyObject* capsule) { delete static_cast<Owner*>(PyCapsule_GetContext(capsule)); };
  const auto capsule = py::reinterpret_steal<py::object>(PyCapsule_New(&owner->view, nullptr, destroy));
  if (!capsule) throw py::error_already_set();
  PyCapsule_SetContext(capsule.ptr(), owner.release());
  return capsule;
}

}  // namespace

void export_frozen_views(py::module_& module) {
  module.def("register_frozen_type",
             [](py::type type) { dlpack::torch.frozen_type = reinterpret_cast<PyTypeObject*>(type.release().ptr()); });
  module.def("frozen_view", &make_view);
}

}  // namespace fastmc
