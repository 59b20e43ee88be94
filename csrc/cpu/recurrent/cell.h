// A cell is the elementwise arithmetic of one recurrent step. Each has a header in cells/. time_loop.h supplies the two
// matrix products, called the projections: x = W_ih input + b_ih and u = W_hh h + b_hh.
//
// A projection holds one block of hidden_size floats for each gate, end to end as in the weights. A hidden size of 36
// then wastes part of one vector, not part of three. So a vector may run past the end of its block. On a load, the
// extra lanes are ignored. On a store they spoil the start of the next block, which is why backward goes from the last
// vector to the first: it stores that start afterwards.
//
// Forward writes a record of each step for backward. A record is a few slots of `padded_size` floats. The first slot is
// the previous hidden state, so the records also serve as the input for the gradient of W_hh.
//
// Each loop holds one transcendental function. Its dependency chain is then short enough for iterations to overlap.
#pragma once

#include "cpu/vector/maths.h"
#include "cpu/vector/rows.h"

namespace fastmc::FASTMC_ISA {

// The buffers for one step of one sample.
struct CellStep {
  int64_t hidden_size, padded_size;  // the second is rounded up to whole vectors
  float* record;
  // The state in forward and its gradient in backward, updated in place. Only an LSTM has a cell state.
  float *hidden, *cell_state;
  // x and u in forward, and their gradients in backward. An LSTM only uses x + u (see kAddsProjections): forward finds
  // that sum in `hidden_proj`, and in backward both pointers are the same buffer.
  float *input_proj, *hidden_proj;
  float gate;  // the attention gate, or 1

  float* slot(int index) const { return record + index * padded_size; }
};

// The buffers for one step of several samples, each with a row for each sample.
struct CellRows {
  int64_t hidden_size;
  Matrix records, hidden, cell_state, input_proj, hidden_proj;
  const float* gates = nullptr;  // the attention gates, if there are any

  CellStep operator[](int64_t m) const {
    return {hidden_size,
            round_to_vectors(hidden_size),
            records[m],
            hidden[m],
            cell_state.data ? cell_state[m] : nullptr,
            input_proj[m],
            hidden_proj[m],
            gates ? gates[m] : 1};
  }
};

// A cell as the time loop sees it. Both functions take the samples from `begin` up to `end`.
struct Cell {
  const char* name = nullptr;       // as in fastmc/cells
  const char* mask_name = nullptr;  // for an error message
  int record_slots = 0;
  bool has_cell_state = false;
  bool adds_projections = false;  // whether the cell uses only x + u
  void (*forward)(const CellRows& rows, int64_t begin, int64_t end) = nullptr;
  // It writes each attention gate's gradient to `gate_grads`, unless that is null.
  void (*backward)(const CellRows& rows, int64_t begin, int64_t end, float* gate_grads) = nullptr;
};

// Throws std::invalid_argument if there is no cell of that name.
const Cell& find_cell(const char* name);

// Makes a Cell from a type that has the same members as LstmCell.
template <class Type>
constexpr Cell cell_of(const char* name) {
  const auto forward = [](const CellRows& given, int64_t begin, int64_t end) {
    const CellRows rows = given;  // a copy, which the stores below cannot alias
    for (int64_t m = begin; m < end; ++m) Type::compute_gates(rows[m]);
    for (int64_t m = begin; m < end; ++m) Type::update_state(rows[m]);
  };
  const auto backward = [](const CellRows& given, int64_t begin, int64_t end, float* gate_grads) {
    const CellRows rows = given;
    for (int64_t m = begin; m < end; ++m) {
      const Vec terms = Type::backward(rows[m]);
      if (gate_grads) gate_grads[m] = reduce_sum(terms);
    }
  };
  return {name, Type::kMaskName, Type::kSlots, Type::kHasCellState, Type::kAddsProjections, forward, backward};
}

// FASTMC_CELL gives a cell the next free index in kCell, from which cell_table.cpp makes its table.
template <int kIndex>
constexpr Cell kCell{};
#define FASTMC_CELL(name, Type) \
  template <>                   \
  constexpr Cell kCell<__COUNTER__> = cell_of<Type>(name)

}  // namespace fastmc::FASTMC_ISA
