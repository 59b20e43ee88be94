// The time loop of every recurrent op, forward and backward, over one chunk of a group's steps. sequences.h defines
// groups, chunks and rows, and cells/ has the cells' formulas.
//
//   Forward, for each step    u = h W_hh^T + b_hh,  then  h = cell(x, u, h)
//   Backward, in reverse      (dx, du, dh) = cell_backward(dh),  then  dh += du W_hh
//
// An LSTM with projections outputs h W_hr^T instead of h, and that is what the next step multiplies by W_hh.
//
// Only this much is sequential. The caller computes x, and the weights' gradients, as products over the whole chunk.
//
// A matrix is indexed either "by row", counting from the chunk's first row, or "by member", with one row for each of
// the group's samples.
#pragma once

#include <initializer_list>

#include "cpu/matmul/linear.h"
#include "cpu/recurrent/layout.h"

namespace fastmc::FASTMC_ISA {

// The recurrent state or its gradient, by member. Only an LSTM has a cell state.
struct State {
  Matrix hidden, cell_state, output = hidden;

  void clear(int64_t member, const ScanProblem& problem) const {
    write_zeros(output, {nullptr, member, 1}, round_to_vectors(problem.output_size));
    if (cell_state.data) write_zeros(cell_state, {nullptr, member, 1}, problem.padded_size);
  }
};

// Reads a group's initial state, or the gradient of its last one.
inline State read_state(const ScanProblem& problem, const ScanGroup& group, const View& h, const View& c,
                        Scratch& scratch) {
  const Matrix output = gather({h, group.direction}, group.samples, problem.output_size, scratch);
  return {problem.is_projected ? zero_matrix(group.samples.count, problem.hidden_size, scratch) : output,
          problem.call.cell.has_cell_state ? gather({c, group.direction}, group.samples, problem.hidden_size, scratch)
                                           : Matrix{},
          output};
}

// The layers that a step applies. Layer is Linear or LinearBackward.
template <class Layer>
struct StepLayers {
  const Layer& hidden;
  const Layer* output = nullptr;  // weight_hr
};

// The buffers of a chunk: the projections x and u, or their gradients, and the cells' records.
struct ChunkBuffers {
  Matrix input_proj;   // by row
  Matrix hidden_proj;  // by member in forward, and by row in backward
  Matrix records;      // by row if they are saved; otherwise by member, and overwritten at every step
  bool saves_records = true;
};

// Rows of the call's tensors that are prefetched while a chunk's steps run.
struct UpcomingRows {
  const View& tensor;
  Chunk chunk;
};
using Upcoming = std::initializer_list<UpcomingRows>;

// Advances `state` through the chunk. gate(member, step) returns a step's attention gate, and finish(member, step) is
// called once that step's new state is ready.
template <class Gate, class Finish>
void run_steps(const ScanProblem& problem, const ScanGroup& group, const Chunk& chunk, StepLayers<Linear> layers,
               const State& state, const ChunkBuffers& buffers, Gate gate, Finish finish, Upcoming upcoming = {}) {
  const Cell& cell = problem.call.cell;
  const int64_t hidden_size = problem.hidden_size;
  Scratch scratch;
  float* gates = scratch.allocate<float>(group.samples.count);
  for (int64_t t = chunk.begin; t < chunk.end; ++t) {
    const int64_t active_count = group.active_count(t), first = group.first_row[t] - chunk.first_row;
    for (const UpcomingRows& next : upcoming) group.prefetch_rows(next.chunk, next.tensor, chunk.share_of(t));
    const CellRows rows{hidden_size,
                        buffers.records.from_row(buffers.saves_records ? first : 0),
                        state.hidden,
                        state.cell_state,
                        buffers.input_proj.from_row(first),
                        buffers.hidden_proj,
                        gates};
    group.for_each_reset(t, [&](int64_t m) { state.clear(m, problem); });
    layers.hidden.apply(active_count, state.output, rows.hidden_proj,
                        cell.adds_projections ? rows.input_proj : layers.hidden.bias, t);
    for_each_share(shares_for_cells(active_count, problem.projection_size), [&](Share share) {
      const int64_t begin = share.begin(active_count), end = share.end(active_count);
      for (int64_t m = begin; m < end; ++m) gates[m] = gate(m, t);
      cell.forward(rows, begin, end);
      for (int64_t m = begin; m < end && !layers.output; ++m) finish(m, t);
    });
    if (!layers.output) continue;
    read(state.output, first_rows(active_count), problem.output_size, problem.previous_output(rows.records));
    read(state.hidden, first_rows(active_count), hidden_size, problem.new_hidden(rows.records));
    layers.output->apply(active_count, state.hidden, state.output, {}, t);
    for (int64_t m = 0; m < active_count; ++m) finish(m, t);
  }
}

// Carries `state_grad` from the end of the chunk back to its start, and fills in the projections' gradients.
// `grad_states` is the gradient of the per-step outputs, by row, or is empty. With projections it must be given, and
// receives the outputs' whole gradients. finish(member, step, gradient) receives the gradient of that step's attention
// gate.
template <class Gate, class Finish>
void run_steps_backward(const ScanProblem& problem, const ScanGroup& group, const Chunk& chunk,
                        StepLayers<LinearBackward> layers, const State& state_grad, Matrix grad_states,
                        const ChunkBuffers& buffers, Gate gate, Finish finish, Upcoming upcoming = {}) {
  const int64_t hidden_size = problem.hidden_size;
  const Matrix hidden = state_grad.hidden;
  Scratch scratch;
  float *gates = scratch.allocate<float>(group.samples.count),
        *gate_grads = scratch.allocate<float>(group.samples.count);
  for (int64_t t = chunk.end - 1; t >= chunk.begin; --t) {
    const int64_t active_count = group.active_count(t), first = group.first_row[t] - chunk.first_row;
    for (const UpcomingRows& next : upcoming) group.prefetch_rows(next.chunk, next.tensor, chunk.share_of(t));
    const CellRows rows{hidden_size,
                        buffers.records.from_row(first),
                        hidden,
                        state_grad.cell_state,
                        buffers.input_proj.from_row(first),
                        buffers.hidden_proj.from_row(first),
                        gates};
    if (layers.output) {
      add(grad_states.from_row(first), state_grad.output, active_count, problem.output_size);
      layers.output->input_gradient(active_count, grad_states.from_row(first), hidden, {}, t);
    }
    for_each_share(shares_for_cells(active_count, problem.projection_size), [&](Share share) {
      const int64_t begin = share.begin(active_count), end = share.end(active_count);
      if (grad_states.data && !layers.output) {
        add(hidden.from_row(begin), grad_states.from_row(first + begin), end - begin, hidden_size);
      }
      for (int64_t m = begin; m < end; ++m) gates[m] = gate(m, t);
      problem.call.cell.backward(rows, begin, end, gate_grads);
      for (int64_t m = begin; m < end; ++m) finish(m, t, gate_grads[m]);
    });
    // The product of the first step gives only the initial state's gradient.
    if (t > 0 || problem.needs_initial_grad) {
      layers.hidden.input_gradient(active_count, rows.hidden_proj, state_grad.output, layers.output ? Matrix{} : hidden,
                                   t);
    }
    group.for_each_reset(t, [&](int64_t m) { state_grad.clear(m, problem); });
  }
}

}  // namespace fastmc::FASTMC_ISA
