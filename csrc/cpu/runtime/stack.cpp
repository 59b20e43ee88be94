#include "cpu/runtime/stack.h"

#include <stdexcept>
#include <utility>

#include "cpu/runtime/scratch.h"

namespace fastmc {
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

// Returns a sequence tensor with its batch dimension first, as the `recurrent` kernel takes it.
View as_batch_first(const RecurrentStack& call, View view) {
  if (view.present() && !call.packed && !call.batch_first) {
    std::swap(view.size[0], view.size[1]);
    std::swap(view.stride[0], view.stride[1]);
  }
  return view;
}

// Allocates a contiguous tensor for one layer's output or its gradient.
View new_output(const RecurrentStack& call, DType dtype, Scratch& scratch) {
  View view = call.input;
  view.dtype = dtype;
  view.size[view.rank - 1] = call.hidden_size * (call.bidirectional ? 2 : 1);
  int64_t count = 1;
  for (int i = view.rank - 1; i >= 0; --i) {
    view.stride[i] = count;
    count *= view.size[i];
  }
  view.data = scratch.allocate<char>(count * item_size(dtype));
  return view;
}

// Returns one layer's rows of an initial or final state [layers * directions, B, H].
View layer_states(const RecurrentStack& call, const View& states, int64_t layer) {
  const int64_t directions = call.bidirectional ? 2 : 1;
  return narrow(states, 0, layer * directions, directions);
}

// Builds the `Recurrent` call for one layer. `tensors` is either `call` itself or its gradients.
Recurrent layer_call(const RecurrentStack& call, const RecurrentStack& tensors, int64_t layer, const View& input) {
  enum Direction { kForward, kReverse };
  enum Kind { kWeightIh, kWeightHh, kBiasIh, kBiasHh };  // torch's order within a direction
  const size_t per_direction = call.bias ? 4 : 2, per_layer = per_direction * (call.bidirectional ? 2 : 1);
  if (tensors.weights.size() != per_layer * call.layers) throw std::invalid_argument("fastmc: a stack lacks weights");
  const auto weight = [&](size_t direction, size_t kind) {
    const size_t index = direction * per_direction + kind;
    return kind < per_direction && index < per_layer ? tensors.weights[layer * per_layer + index] : View();
  };
  Recurrent result;
  result.input = as_batch_first(call, input);
  result.mask = tensors.mask;
  result.reset = tensors.reset;
  result.batch_sizes = tensors.batch_sizes;
  result.h0 = layer_states(call, tensors.h0, layer);
  result.c0 = layer_states(call, tensors.c0, layer);
  result.weight_ih = weight(kForward, kWeightIh);
  result.weight_hh = weight(kForward, kWeightHh);
  result.bias_ih = weight(kForward, kBiasIh);
  result.bias_hh = weight(kForward, kBiasHh);
  result.reverse_weight_ih = weight(kReverse, kWeightIh);
  result.reverse_weight_hh = weight(kReverse, kWeightHh);
  result.reverse_bias_ih = weight(kReverse, kBiasIh);
  result.reverse_bias_hh = weight(kReverse, kBiasHh);
  result.cell = call.cell;
  result.bidirectional = call.bidirectional;
  result.packed_batch = call.packed ? call.batch : 0;
  return result;
}

// Builds one layer's list of outputs, or of their gradients, from the stack's list and the layer's own `output`.
Tensors layer_outputs(const RecurrentStack& call, const Tensors& all, int64_t layer, const View& output) {
  const View &h_n = all.at[1], &c_n = all.at[2];
  return {{as_batch_first(call, output), layer_states(call, h_n, layer), layer_states(call, c_n, layer)}};
}

struct Saved {
  explicit Saved(const Tensors& all) : records(all.at[0]), inner_outputs(all.at[1]) {}

  View records, inner_outputs;
};

}  // namespace

void stack_forward(const Kernel<Recurrent>& kernel, const RecurrentStack& call, const Tensors& outputs,
                   const Tensors& saved_list) {
  const Saved saved(saved_list);
  Scratch scratch;
  View input = call.input, buffers[2];  // in inference, the inner layers' outputs alternate between two buffers
  for (int64_t layer = 0; layer < call.layers; ++layer) {
    View output = layer + 1 == call.layers ? outputs.at[0] : select(saved.inner_outputs, layer);
    if (!output.present()) {
      if (layer < 2) buffers[layer] = new_output(call, call.input.dtype, scratch);
      output = buffers[layer % 2];
    }
    kernel.forward(layer_call(call, call, layer, input), layer_outputs(call, outputs, layer, output),
                   {{select(saved.records, layer)}});
    input = output;
  }
}

void stack_backward(const Kernel<Recurrent>& kernel, const RecurrentStack& call, const Tensors& saved_list,
                    const Tensors& grad_outputs, const RecurrentStack& grads) {
  const Saved saved(saved_list);
  Scratch scratch;
  View grad_output = grad_outputs.at[0], inner_grads[2];
  for (int64_t layer = call.layers - 1; layer >= 0; --layer) {
    View& inner = inner_grads[layer % 2];
    if (layer > 0 && !inner.present()) inner = new_output(call, DType::kFloat32, scratch);
    const View input = layer > 0 ? select(saved.inner_outputs, layer - 1) : call.input;
    const View input_grad = layer > 0 ? inner : grads.input;
    kernel.backward(layer_call(call, call, layer, input), {{select(saved.records, layer)}},
                    layer_outputs(call, grad_outputs, layer, grad_output), layer_call(call, grads, layer, input_grad));
    grad_output = input_grad;
  }
}

}  // namespace fastmc
