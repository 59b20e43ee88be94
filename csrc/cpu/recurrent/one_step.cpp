// The `recurrent_cell` op: a layer that takes one step, with no dimension for time.
#include "cpu/entries.h"
#include "cpu/recurrent/layout.h"

namespace fastmc::FASTMC_ISA {
namespace {

// `tensors` is either `call` itself or its gradients.
ScanInputs inputs_of(const RecurrentCell& call, const RecurrentCell& tensors) {
  const View& rows = tensors.input;
  const View steps{rows.data, rows.dtype, 3, {rows.size[0], 1, rows.size[1]}, {rows.stride[0], 0, rows.stride[1]}};
  ScanInputs inputs{find_cell(call.cell.text), "", rows.present() ? steps : rows, {}};
  inputs.weights[0] = cell_weights(tensors);
  inputs.h0 = tensors.h0;
  inputs.c0 = tensors.c0;
  inputs.precision = call.precision;
  return inputs;
}

}  // namespace

template <>
void forward(const RecurrentCell& call, const Tensors& outputs, const Tensors& saved) {
  scan_forward(inputs_of(call, call), {{}, outputs.at[0], outputs.at[1]}, saved.only());
}

template <>
void backward(const RecurrentCell& call, const Tensors& saved, const Tensors& grad_outputs,
              const RecurrentCell& grads) {
  scan_backward(inputs_of(call, call), saved.only(), {{}, grad_outputs.at[0], grad_outputs.at[1]},
                inputs_of(call, grads));
}

}  // namespace fastmc::FASTMC_ISA
