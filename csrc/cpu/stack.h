// All the layers of a GRU or LSTM module in one call, since a short call would otherwise be mostly Python.
#pragma once

#include <vector>

#include "cpu/kernel_table.h"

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
  FIELD(bool, packed)
FASTMC_CALL(RecurrentStack, FASTMC_RECURRENT_STACK);

// These take no projections and no dropout. `saved` is empty, or holds each layer's records as a row of a matrix,
// and then the outputs of all layers but the last, each laid out as that one's.
void stack_forward(const Kernel<Recurrent>& kernel, const RecurrentStack& call, const Tensors& outputs,
                   const Tensors& saved);
void stack_backward(const Kernel<Recurrent>& kernel, const RecurrentStack& call, const Tensors& saved,
                    const Tensors& output_grads, const RecurrentStack& grads);

}  // namespace fastmc
