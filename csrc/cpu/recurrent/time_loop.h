// The time loop of every recurrent op, forward and backward, over one chunk of a group's steps. scan.h defines groups,
// chunks and rows, and cells.h has the cells' formulas.
//
//   Forward, for each step    u = h W_hh^T + b_hh,  then  h = cell(x, u, h)
//   Backward, in reverse      (dx, du, dh) = cell_backward(dh),  then  dh += du W_hh
//
// Only this much is sequential. The caller computes x, and the weights' gradients, as products over the whole chunk.
//
// A matrix is indexed either "by row", counting from the chunk's first row, or "by member", with one row for each of
// the group's samples.
#pragma once

#include "cpu/matmul/linear.h"
#include "cpu/recurrent/layout.h"

namespace fastmc::FASTMC_ISA {

// The recurrent state or its gradient, by member. Only an LSTM has a cell state.
struct State {
  Matrix hidden, cell_state;

  void clear(int64_t member, int64_t hidden_size) const {
    for (const Matrix& part : {hidden, cell_state}) {
      if (part.data) write_zeros(part, {nullptr, member, 1}, round_to_vectors(hidden_size));
    }
  }
};

// The buffers of a chunk: the projections x and u, or their gradients, and the cells' records.
struct ChunkBuffers {
  Matrix input_proj;   // by row
  Matrix hidden_proj;  // by member in forward, and by row in backward
  Matrix records;      // by row if they are saved; otherwise by member, and overwritten at every step
  bool saves_records = true;
};

// Advances `state` through the chunk. gate(member, step) returns a step's attention gate, and finish(member, step) is
// called once that step's new state is ready.
template <class CellType, class Gate, class Finish>
void run_steps(const ScanGroup& group, const Chunk& chunk, const Linear& hidden_layer, const State& state,
               const ChunkBuffers& buffers, Gate gate, Finish finish) {
  const int64_t hidden_size = group.problem.hidden_size;
  for (int64_t t = chunk.begin; t < chunk.end; ++t) {
    const int64_t active_count = group.active_count(t), first = group.first_row[t] - chunk.first_row;
    const Matrix projected = buffers.input_proj.from_row(first);
    const Matrix record = buffers.records.from_row(buffers.saves_records ? first : 0);
    group.for_each_reset(t, [&](int64_t m) { state.clear(m, hidden_size); });
    hidden_layer.apply(active_count, state.hidden, buffers.hidden_proj,
                       CellType::kAddsProjections ? projected : hidden_layer.bias, t);
    const auto step = [=](int64_t m, float gate_value) {
      float* cell_state = state.cell_state.data ? state.cell_state[m] : nullptr;
      return CellStep{hidden_size,  round_to_vectors(hidden_size), record[m], state.hidden[m], cell_state,
                      projected[m], buffers.hidden_proj[m],        gate_value};
    };
    for_each_share(shares_for_cells(active_count, group.problem.projection_size), [&](Share share) {
      const int64_t begin = share.begin(active_count), end = share.end(active_count);
      for (int64_t m = begin; m < end; ++m) CellType::compute_gates(step(m, 1));
      for (int64_t m = begin; m < end; ++m) CellType::update_state(step(m, gate(m, t)));
      for (int64_t m = begin; m < end; ++m) finish(m, t);
    });
  }
}

// Carries `state_grad` from the end of the chunk back to its start, and fills in the projections' gradients.
// `grad_states` is the gradient of the per-step outputs, by row, or is empty. finish(member, step, terms) receives a
// vector whose lanes add up to the gradient of that step's attention gate.
template <class CellType, class Gate, class Finish>
void run_steps_backward(const ScanGroup& group, const Chunk& chunk, const LinearBackward& hidden_layer,
                        const State& state_grad, Matrix grad_states, const ChunkBuffers& buffers, Gate gate,
                        Finish finish) {
  const int64_t hidden_size = group.problem.hidden_size;
  const Matrix hidden = state_grad.hidden;
  for (int64_t t = chunk.end - 1; t >= chunk.begin; --t) {
    const int64_t active_count = group.active_count(t), first = group.first_row[t] - chunk.first_row;
    for_each_share(shares_for_cells(active_count, group.problem.projection_size), [&](Share share) {
      const int64_t begin = share.begin(active_count), end = share.end(active_count);
      if (grad_states.data) add(hidden.from_row(begin), grad_states.from_row(first + begin), end - begin, hidden_size);
      for (int64_t m = begin; m < end; ++m) {
        float* cell_state = state_grad.cell_state.data ? state_grad.cell_state[m] : nullptr;
        finish(m, t,
               CellType::backward({hidden_size, round_to_vectors(hidden_size), buffers.records[first + m], hidden[m],
                                   cell_state, buffers.input_proj[first + m], buffers.hidden_proj[first + m],
                                   gate(m, t)}));
      }
    });
    // The product of the first step gives only the initial state's gradient.
    if (t > 0 || group.problem.needs_initial_grad) {
      hidden_layer.input_gradient(active_count, buffers.hidden_proj.from_row(first), hidden, hidden, t);
    }
    group.for_each_reset(t, [&](int64_t m) { state_grad.clear(m, hidden_size); });
  }
}

}  // namespace fastmc::FASTMC_ISA
