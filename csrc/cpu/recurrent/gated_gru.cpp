// The `gated_gru` op: one layer in one direction, with an attention gate.
#include "cpu/entries.h"
#include "cpu/recurrent/layout.h"

namespace fastmc::FASTMC_ISA {
namespace {

// `tensors` is either `call` itself or its gradients.
ScanInputs inputs_of(const GatedGRU& call, const GatedGRU& tensors) {
  ScanInputs inputs{find_cell(call.mode.text), "gated_gru: mask", as_batch(tensors.input, call.packed_batch),
                    tensors.mask};
  inputs.weights[0] = cell_weights(tensors);
  inputs.gate = as_batch(tensors.gate, call.packed_batch);
  inputs.batch_sizes = tensors.batch_sizes;
  inputs.precision = call.precision;
  inputs.h0 = tensors.h0;
  return inputs;
}

ScanOutputs outputs_of(const GatedGRU& call, const Tensors& all) {
  return {as_batch(all.at[1], call.packed_batch), all.at[0], {}};
}

}  // namespace

template <>
void forward(const GatedGRU& call, const Tensors& outputs, const Tensors& saved) {
  scan_forward(inputs_of(call, call), outputs_of(call, outputs), saved.only());
}

template <>
void backward(const GatedGRU& call, const Tensors& saved, const Tensors& grad_outputs, const GatedGRU& grads) {
  scan_backward(inputs_of(call, call), saved.only(), outputs_of(call, grad_outputs), inputs_of(call, grads));
}

}  // namespace fastmc::FASTMC_ISA
