// Runs all the layers of a GRU or LSTM module in one native call. With one call for each layer, a short sequence would
// spend most of its time in Python. Each layer goes through the `recurrent` kernel.
#pragma once

#include <vector>

#include "cpu/runtime/kernel_table.h"

namespace fastmc {

using Views = std::vector<View>;

#define FASTMC_RECURRENT_STACK(FIELD) \
  FIELD(View, input)                  \
  FIELD(View, mask)                   \
  FIELD(View, reset)                  \
  FIELD(View, batch_sizes)            \
  FIELD(View, h0)                     \
  FIELD(View, c0)                     \
  FIELD(Views, weights)               \
  FIELD(Cell, cell)                   \
  FIELD(int64_t, batch)               \
  FIELD(int64_t, hidden_size)         \
  FIELD(int64_t, proj_size)           \
  FIELD(int64_t, layers)              \
  FIELD(bool, bidirectional)          \
  FIELD(bool, bias)                   \
  FIELD(double, dropout)              \
  FIELD(bool, training)               \
  FIELD(bool, batch_first)            \
  FIELD(bool, packed)                 \
  FIELD(bool, time_major)
FASTMC_CALL(RecurrentStack, FASTMC_RECURRENT_STACK);

// These two support neither LSTM projections nor dropout between layers. `saved` is empty in inference. In training it
// holds a matrix with one row of records for each layer, and then the outputs of all layers but the last, each in the
// layout of the stack's output.
void stack_forward(const Kernel<Recurrent>& kernel, const RecurrentStack& call, const Tensors& outputs,
                   const Tensors& saved);
void stack_backward(const Kernel<Recurrent>& kernel, const RecurrentStack& call, const Tensors& saved,
                    const Tensors& grad_outputs, const RecurrentStack& grads);

}  // namespace fastmc
