// The steps of a cell over one chunk of a group's rows, forward and backward. Every recurrent op runs this loop.
//
// A matrix "by row" starts at the chunk's first row, and one "by member" has a row for each of the group's samples.
#pragma once

#include "cpu/kernels/linear.h"
#include "cpu/kernels/scan.h"

namespace fastmc::FASTMC_ISA {

// By member: the state, or its gradient. Only an LSTM has a memory.
struct State {
  Matrix hidden, memory;

  void clear(int64_t member, int64_t size) const {
    for (const Matrix& part : {hidden, memory}) {
      if (part.data) write_zeros(part, {nullptr, member, 1}, whole_vectors(size));
    }
  }
};

// The cells' projections or their gradients, and their records.
struct StepRows {
  Matrix from_input;  // by row
  Matrix from_state;  // by member in forward, and by row in backward
  Matrix records;     // by row, or by member if they are not kept
  bool keeps_records = true;
};

// gate(member, step) is a step's attention gate. finish(member, step) is called once its new state is ready.
template <class CellType, class Gate, class Finish>
void run_steps(const ScanGroup& group, const Chunk& chunk, const Linear& of_state, const State& state,
               const StepRows& rows, Gate gate, Finish finish) {
  const int64_t size = group.plan.size;
  for (int64_t t = chunk.begin; t < chunk.end; ++t) {
    const int64_t running = group.running(t), first = group.first_row[t] - chunk.first_row;
    const Matrix projected = rows.from_input.from_row(first),
                 record = rows.records.from_row(rows.keeps_records ? first : 0);
    group.for_each_reset(t, [&](int64_t m) { state.clear(m, size); });
    of_state.apply(running, state.hidden, rows.from_state, CellType::kAddsProjections ? projected : of_state.bias, t);
    const auto step = [=](int64_t m, float share) {
      float* memory = state.memory.data ? state.memory[m] : nullptr;
      return Step{size,   whole_vectors(size), record[m],          state.hidden[m],
                  memory, projected[m],        rows.from_state[m], share};
    };
    share_out(shares_for_cells(running, group.plan.projection), [&](Share share) {
      const int64_t begin = share.begin(running), end = share.end(running);
      for (int64_t m = begin; m < end; ++m) CellType::open_gates(step(m, 1));
      for (int64_t m = begin; m < end; ++m) CellType::advance(step(m, gate(m, t)));
      for (int64_t m = begin; m < end; ++m) finish(m, t);
    });
  }
}

// Takes `state_grad` from after the chunk to before it, and fills the projections' gradients. `states_grad` is by
// row, or empty. finish(member, step, terms) gets a vector whose lanes add up to the gate's gradient.
template <class CellType, class Gate, class Finish>
void run_steps_backward(const ScanGroup& group, const Chunk& chunk, const LinearBackward& of_state,
                        const State& state_grad, Matrix states_grad, const StepRows& rows, Gate gate, Finish finish) {
  const int64_t size = group.plan.size;
  const Matrix hidden = state_grad.hidden;
  for (int64_t t = chunk.end - 1; t >= chunk.begin; --t) {
    const int64_t running = group.running(t), first = group.first_row[t] - chunk.first_row;
    share_out(shares_for_cells(running, group.plan.projection), [&](Share share) {
      const int64_t begin = share.begin(running), end = share.end(running);
      if (states_grad.data) add(hidden.from_row(begin), states_grad.from_row(first + begin), end - begin, size);
      for (int64_t m = begin; m < end; ++m) {
        float* memory = state_grad.memory.data ? state_grad.memory[m] : nullptr;
        finish(m, t,
               CellType::backward({size, whole_vectors(size), rows.records[first + m], hidden[m], memory,
                                   rows.from_input[first + m], rows.from_state[first + m], gate(m, t)}));
      }
    });
    // The product of the first step gives only the initial state's gradient.
    if (t > 0 || group.plan.needs_initial_grad)
      of_state.to_inputs(running, rows.from_state.from_row(first), hidden, hidden, t);
    group.for_each_reset(t, [&](int64_t m) { state_grad.clear(m, size); });
  }
}

}  // namespace fastmc::FASTMC_ISA
