// The `recurrent` op: all the layers of a module in one native call, so that a short sequence spends little time in
// Python. It has no dropout between layers.
//
// In training it saves a matrix with one row of records for each layer, and then the outputs of all layers but the
// last.
#include <stdexcept>
#include <utility>

#include "cpu/entries.h"
#include "cpu/recurrent/layout.h"

namespace fastmc::FASTMC_ISA {
namespace {

// Returns view[index].
View select(const View& view, int64_t index) {
  if (!view.present()) return view;
  View result = narrow(view, 0, index, 1);
  for (int i = 0; i + 1 < view.rank; ++i) {
    result.size[i] = view.size[i + 1];
    result.stride[i] = view.stride[i + 1];
  }
  --result.rank;
  return result;
}

// Returns a sequence tensor with its batch dimension first, as the time loop takes it.
View as_batch_first(const Recurrent& call, View view) {
  if (view.present() && !call.packed_batch && !call.batch_first) {
    std::swap(view.size[0], view.size[1]);
    std::swap(view.stride[0], view.stride[1]);
  }
  return as_batch(view, call.packed_batch);
}

// Allocates a contiguous tensor for one layer's output or its gradient.
View new_output(const Recurrent& call, DType dtype, Scratch& scratch) {
  View view = call.input;
  view.dtype = dtype;
  view.size[view.rank - 1] = call.weights.at(1).size[1] * (call.bidirectional ? 2 : 1);
  int64_t count = 1;
  for (int i = view.rank - 1; i >= 0; --i) {
    view.stride[i] = count;
    count *= view.size[i];
  }
  view.data = scratch.allocate<char>(count * item_size(dtype));
  return view;
}

// Returns one layer's rows of an initial or final state [layers * directions, B, H].
View layer_states(const Recurrent& call, const View& states, int64_t layer) {
  const int64_t directions = call.bidirectional ? 2 : 1;
  return narrow(states, 0, layer * directions, directions);
}

// Returns the inputs of one layer. `tensors` is either `call` itself or its gradients.
ScanInputs layer_inputs(const Recurrent& call, const Recurrent& tensors, int64_t layer, const View& input) {
  const size_t directions = call.bidirectional ? 2 : 1, per_direction = (call.bias ? 4 : 2) + (call.proj_size > 0);
  if (tensors.weights.size() != call.layers * directions * per_direction) {
    throw std::invalid_argument("fastmc: a stack lacks weights");
  }
  const Cell& cell = find_cell(call.cell.text);
  ScanInputs inputs{cell, cell.mask_name, as_batch_first(call, input), tensors.mask};
  inputs.precision = call.precision;
  inputs.reset = tensors.reset;
  inputs.batch_sizes = tensors.batch_sizes;
  inputs.h0 = layer_states(call, tensors.h0, layer);
  inputs.c0 = layer_states(call, tensors.c0, layer);
  inputs.directions = int(directions);
  for (size_t direction = 0; direction < directions; ++direction) {
    const View* weights = &tensors.weights[(layer * directions + direction) * per_direction];
    inputs.weights[direction] = {weights[0], weights[1], call.bias ? weights[2] : View(),
                                 call.bias ? weights[3] : View()};
    if (call.proj_size) inputs.weight_hr[direction] = weights[per_direction - 1];
  }
  return inputs;
}

// Returns one layer's outputs, or their gradients, from the stack's list and the layer's own `output`.
ScanOutputs layer_outputs(const Recurrent& call, const Tensors& all, int64_t layer, const View& output) {
  const View &h_n = all.at[1], &c_n = all.at[2];
  return {as_batch_first(call, output), layer_states(call, h_n, layer), layer_states(call, c_n, layer)};
}

struct Saved {
  explicit Saved(const Tensors& all) : records(all.at[0]), inner_outputs(all.at[1]) {}

  View records, inner_outputs;
};

void run_layers(const Recurrent& call, const Tensors& outputs, const Saved& saved) {
  Scratch scratch;
  View input = call.input, buffers[2];  // in inference, the inner layers' outputs alternate between two buffers
  for (int64_t layer = 0; layer < call.layers; ++layer) {
    View output = layer + 1 == call.layers ? outputs.at[0] : select(saved.inner_outputs, layer);
    if (!output.present()) {
      if (layer < 2) buffers[layer] = new_output(call, call.input.dtype, scratch);
      output = buffers[layer % 2];
    }
    scan_forward(layer_inputs(call, call, layer, input), layer_outputs(call, outputs, layer, output),
                 select(saved.records, layer));
    input = output;
  }
}

// Returns the size of the team that the first layer would start.
int first_team(const Recurrent& call) {
  Scratch scratch;
  return ScanProblem(layer_inputs(call, call, 0, call.input), {}, false, scratch).division.team;
}

}  // namespace

template <>
void forward(const Recurrent& call, const Tensors& outputs, const Tensors& saved_list) {
  const Saved saved(saved_list);
  // Starting a team is a good part of a short call, so in inference the layers share one.
  const int team = call.layers > 1 && !saved.records.present() ? first_team(call) : 1;
  team > 1 ? with_team(team, [&] { run_layers(call, outputs, saved); }) : run_layers(call, outputs, saved);
}

template <>
void backward(const Recurrent& call, const Tensors& saved_list, const Tensors& grad_outputs, const Recurrent& grads) {
  const Saved saved(saved_list);
  Scratch scratch;
  View grad_output = grad_outputs.at[0], inner_grads[2];
  for (int64_t layer = call.layers - 1; layer >= 0; --layer) {
    View& inner = inner_grads[layer % 2];
    if (layer > 0 && !inner.present()) inner = new_output(call, DType::kFloat32, scratch);
    const View input = layer > 0 ? select(saved.inner_outputs, layer - 1) : call.input;
    const View input_grad = layer > 0 ? inner : grads.input;
    scan_backward(layer_inputs(call, call, layer, input), select(saved.records, layer),
                  layer_outputs(call, grad_outputs, layer, grad_output), layer_inputs(call, grads, layer, input_grad));
    grad_output = input_grad;
  }
}

}  // namespace fastmc::FASTMC_ISA
