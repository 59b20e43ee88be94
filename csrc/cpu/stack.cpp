#include "cpu/stack.h"

#include <stdexcept>
#include <utility>

#include "cpu/scratch.h"

namespace fastmc {
namespace {

// `view` at one index of its first dimension.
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

// Sequences as a layer takes them, with the samples first.
View by_sample(const RecurrentStack& call, View view) {
  if (view.present() && !call.packed && !call.batch_first) {
    std::swap(view.size[0], view.size[1]);
    std::swap(view.stride[0], view.stride[1]);
  }
  return view;
}

// Dense room for one layer's output or its gradient.
View new_output(const RecurrentStack& call, DType dtype, Scratch& scratch) {
  View view = call.input;
  view.dtype = dtype;
  view.size[view.rank - 1] = call.hidden_size * (call.bidirectional ? 2 : 1);
  int64_t count = 1;
  for (int i = view.rank - 1; i >= 0; --i) {
    view.stride[i] = count;
    count *= view.size[i];
  }
  view.data = scratch.take<char>(count * item_size(dtype));
  return view;
}

View states_of(const RecurrentStack& call, const View& states, int64_t layer) {
  const int64_t directions = call.bidirectional ? 2 : 1;
  return narrow(states, 0, layer * directions, directions);
}

// One layer's part of `tensors`, which is the call or its gradients.
Recurrent layer_of(const RecurrentStack& call, const RecurrentStack& tensors, int64_t layer, const View& input) {
  const size_t per_direction = call.bias ? 4 : 2, per_layer = per_direction * (call.bidirectional ? 2 : 1);
  if (tensors.weights.size() != per_layer * call.layers) throw std::invalid_argument("fastmc: a stack lacks weights");
  const auto weight = [&](size_t direction, size_t kind) {
    const size_t index = direction * per_direction + kind;
    return kind < per_direction && index < per_layer ? tensors.weights[layer * per_layer + index] : View();
  };
  Recurrent result;
  result.input = by_sample(call, input);
  result.mask = tensors.mask;
  result.reset = tensors.reset;
  result.batch_sizes = tensors.batch_sizes;
  result.h0 = states_of(call, tensors.h0, layer);
  result.c0 = states_of(call, tensors.c0, layer);
  result.weight_ih = weight(0, 0);
  result.weight_hh = weight(0, 1);
  result.bias_ih = weight(0, 2);
  result.bias_hh = weight(0, 3);
  result.reverse_weight_ih = weight(1, 0);
  result.reverse_weight_hh = weight(1, 1);
  result.reverse_bias_ih = weight(1, 2);
  result.reverse_bias_hh = weight(1, 3);
  result.cell = call.cell;
  result.bidirectional = call.bidirectional;
  result.packed_batch = call.packed ? call.batch : 0;
  return result;
}

// One layer's outputs or their gradients, from the stack's.
Tensors results_of(const RecurrentStack& call, const Tensors& all, int64_t layer, const View& output) {
  const View &h_n = all.at[1], &c_n = all.at[2];
  return {{by_sample(call, output), states_of(call, h_n, layer), states_of(call, c_n, layer)}};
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
  View input = call.input, unsaved[2];  // the inner layers take turns with these
  for (int64_t layer = 0; layer < call.layers; ++layer) {
    View output = layer + 1 == call.layers ? outputs.at[0] : select(saved.inner_outputs, layer);
    if (!output.present()) {
      if (layer < 2) unsaved[layer] = new_output(call, call.input.dtype, scratch);
      output = unsaved[layer % 2];
    }
    kernel.forward(layer_of(call, call, layer, input), results_of(call, outputs, layer, output),
                   {{select(saved.records, layer)}});
    input = output;
  }
}

void stack_backward(const Kernel<Recurrent>& kernel, const RecurrentStack& call, const Tensors& saved_list,
                    const Tensors& output_grads, const RecurrentStack& grads) {
  const Saved saved(saved_list);
  Scratch scratch;
  View output_grad = output_grads.at[0], inner_grads[2];
  for (int64_t layer = call.layers - 1; layer >= 0; --layer) {
    View& inner = inner_grads[layer % 2];
    if (layer > 0 && !inner.present()) inner = new_output(call, DType::kFloat32, scratch);
    const View input = layer > 0 ? select(saved.inner_outputs, layer - 1) : call.input;
    const View input_grad = layer > 0 ? inner : grads.input;
    kernel.backward(layer_of(call, call, layer, input), {{select(saved.records, layer)}},
                    results_of(call, output_grads, layer, output_grad), layer_of(call, grads, layer, input_grad));
    output_grad = input_grad;
  }
}

}  // namespace fastmc
