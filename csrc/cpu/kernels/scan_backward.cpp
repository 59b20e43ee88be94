// The steps in reverse carry only the state's gradient.
#include "cpu/kernels/entries.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/scan.h"

namespace fastmc::FASTMC_ISA {
namespace {

struct Direction {
  LinearBackward of_input, of_state;
};

// The second direction adds to what the first one wrote.
void write_input_grad(const ScanGroup& group, const Chunk& chunk, Matrix from_input, const LinearBackward& of_input,
                      const View& to) {
  const int64_t width = group.plan.width;
  Scratch scratch;
  const Matrix rows = new_matrix(chunk.rows, width, scratch);
  if (group.direction) {
    group.for_each_row(chunk, to,
                       [=](const Plane& plane, int64_t at, int64_t row) { read(plane, at, width, rows[row]); });
  }
  of_input.to_inputs(chunk.rows, from_input, rows, group.direction ? rows : Matrix{});
  group.for_each_row(chunk, to,
                     [=](const Plane& plane, int64_t at, int64_t row) { write(plane, at, width, rows[row]); });
}

template <class CellType>
void run_group(const ScanGroup& group, int64_t part, const Direction& maps, Matrix records,
               const ScanOutputs& grad_outputs, const ScanInputs& grads) {
  const ScanPlan& plan = group.plan;
  const int64_t size = plan.size, column = group.direction * size;
  const int64_t most_rows = smaller(plan.kChunkRows, group.first_row[group.steps]);
  Scratch scratch;
  const Matrix hidden = gather({grad_outputs.last_h, group.direction}, group.samples, size, scratch);
  const Matrix memory = gather({grad_outputs.last_c, group.direction}, group.samples, size, scratch);
  const Matrix inputs = new_matrix(most_rows, plan.width, scratch), states_grad = new_matrix(most_rows, size, scratch);
  const Matrix from_state = new_matrix(most_rows, plan.projection + kLanes, scratch);
  const Matrix from_input =
      CellType::kAddsProjections ? from_state : new_matrix(most_rows, plan.projection + kLanes, scratch);
  const Plane gate(plan.call.gate), gate_grad(grads.gate);

  for (Chunk chunk{group.steps, 0, 0, 0}; chunk.begin > 0;) {
    chunk = group.chunk_until(chunk.begin);
    if (grad_outputs.states.present()) {
      group.for_each_row(chunk, grad_outputs.states, [=](const Plane& plane, int64_t at, int64_t row) {
        read(plane.from_column(column), at, size, states_grad[row]);
      });
    }
    for (int64_t t = chunk.end - 1; t >= chunk.begin; --t) {
      const int64_t running = group.running(t), first = group.first_row[t] - chunk.first_row;
      const Matrix record = records.from_row(group.first_row[t]);
      if (grad_outputs.states.present()) add(hidden, states_grad.from_row(first), running, size);
      for (int64_t m = running - 1; m >= 0; --m) {
        const int64_t sample = group.samples[m], position = group.position(m, t);
        const Vec shares =
            CellType::backward({size, whole_vectors(size), record[m], hidden[m], memory[m], from_input[first + m],
                                from_state[first + m], gate ? read_one(gate, sample, position) : 1});
        if (gate_grad) write_one(gate_grad, sample, position, sum_of(shares));
      }
      maps.of_state.to_inputs(running, from_state.from_row(first), hidden, hidden);
    }
    maps.of_state.accumulate(part, chunk.rows, records.from_row(chunk.first_row), from_state);
    group.read_inputs(chunk, inputs);
    maps.of_input.accumulate(part, chunk.rows, inputs, from_input);
    if (grads.input.present()) write_input_grad(group, chunk, from_input, maps.of_input, grads.input);
  }
  if (group.direction == 0) group.zero_padding(grads.input, 0, plan.width);
  write({grads.h0, group.direction}, group.samples, size, hidden);
  write({grads.c0, group.direction}, group.samples, size, memory);
}

void scan(const ScanInputs& call, const View& saved, const ScanOutputs& grad_outputs, const ScanInputs& grads) {
  Scratch shared;
  const ScanPlan plan(call, saved, true, shared);
  Direction maps[2];
  for (int direction = 0; direction < plan.directions; ++direction) {
    const CellWeights &weights = call.weights[direction], &wanted = grads.weights[direction];
    maps[direction] = {{weights.weight_ih, wanted.weight_ih, wanted.bias_ih, plan.rows, plan.parts, shared},
                       {weights.weight_hh, wanted.weight_hh, wanted.bias_hh, plan.rows, plan.parts, shared}};
  }
  parallel(plan.parts, plan.workers, [&](int64_t part, Scratch&) {
    write_zeros(grads.gate, plan.samples[part], call.input.size[1]);
    for (int direction = 0; direction < plan.directions; ++direction) {
      maps[direction].of_input.start(part);
      maps[direction].of_state.start(part);
      for_each_group(plan, part, direction, [&](const ScanGroup& group, Matrix records) {
        with_cell(call.cell, [&](auto cell) {
          run_group<decltype(cell)>(group, part, maps[direction], records, grad_outputs, grads);
        });
      });
    }
  });
  for (int direction = 0; direction < plan.directions; ++direction) {
    maps[direction].of_input.write_gradients();
    maps[direction].of_state.write_gradients();
  }
}

}  // namespace

template <>
void backward(const GatedGRU& call, const Tensors& saved, const Tensors& grad_outputs, const GatedGRU& grads) {
  scan(ScanInputs(call), saved.at[0], {call, grad_outputs}, ScanInputs(grads));
}

template <>
void backward(const Recurrent& call, const Tensors& saved, const Tensors& grad_outputs, const Recurrent& grads) {
  scan(ScanInputs(call), saved.at[0], {call, grad_outputs}, ScanInputs(grads));
}

}  // namespace fastmc::FASTMC_ISA
