// The steps in reverse carry only the state's gradient.
#include "cpu/kernels/entries.h"
#include "cpu/kernels/time_loop.h"

namespace fastmc::FASTMC_ISA {
namespace {

struct Direction {
  LinearBackward of_input, of_state;
};

// With `adds`, the rows are added to what the other direction wrote.
void write_input_grad(const ScanGroup& group, const Chunk& chunk, Matrix from_input, const LinearBackward& of_input,
                      const View& to, bool adds) {
  const int64_t width = group.plan.width;
  Scratch scratch;
  const Matrix rows = new_matrix(chunk.rows, width, scratch);
  if (adds) {
    group.for_each_row(chunk, to,
                       [=](const Plane& plane, int64_t at, int64_t row) { read(plane, at, width, rows[row]); });
  }
  of_input.to_inputs(chunk.rows, from_input, rows, adds ? rows : Matrix{});
  group.for_each_row(chunk, to,
                     [=](const Plane& plane, int64_t at, int64_t row) { write(plane, at, width, rows[row]); });
}

// `set_aside` is empty, or takes this direction's share of the input's gradient, with a row for each of the group's.
template <class CellType>
void run_group(const ScanGroup& group, int64_t part, const Direction& maps, Matrix records,
               const ScanOutputs& grad_outputs, const ScanInputs& grads, Matrix set_aside) {
  const ScanPlan& plan = group.plan;
  const int64_t size = plan.size, column = group.direction * size;
  const int64_t most_rows = smaller(plan.kChunkRows, group.first_row[group.steps]);
  Scratch scratch;
  const auto last = [&](const View& grad) { return gather({grad, group.direction}, group.samples, size, scratch); };
  const State state{last(grad_outputs.last_h), plan.call.cell == Cell::kLstm ? last(grad_outputs.last_c) : Matrix{}};
  const Matrix inputs = new_matrix(most_rows, plan.width, scratch);
  const Matrix states_grad = grad_outputs.states.present() ? new_matrix(most_rows, size, scratch) : Matrix{};
  const Matrix from_state = new_matrix(most_rows, plan.projection + kLanes, scratch);
  const Matrix from_input =
      CellType::kAddsProjections ? from_state : new_matrix(most_rows, plan.projection + kLanes, scratch);
  const Plane gate(plan.call.gate), gate_grad(grads.gate);

  for (Chunk chunk{group.steps, 0, 0, 0}; chunk.begin > 0;) {
    chunk = group.chunk_until(chunk.begin);
    if (states_grad.data) {
      group.for_each_row(chunk, grad_outputs.states, [=](const Plane& plane, int64_t at, int64_t row) {
        read(plane.from_column(column), at, size, states_grad[row]);
      });
    }
    const StepRows rows{from_input, from_state, records.from_row(chunk.first_row)};
    run_steps_backward<CellType>(
        group, chunk, maps.of_state, state, states_grad, rows,
        [&](int64_t m, int64_t t) { return gate ? read_one(gate, group.samples[m], group.position(m, t)) : 1; },
        [&](int64_t m, int64_t t, Vec terms) {
          if (gate_grad) write_one(gate_grad, group.samples[m], group.position(m, t), sum_of(terms));
        });
    maps.of_state.accumulate(part, chunk.rows, rows.records, from_state);
    group.read_inputs(chunk, inputs);
    maps.of_input.accumulate(part, chunk.rows, inputs, from_input);
    if (set_aside.data) {
      maps.of_input.to_inputs(chunk.rows, from_input, set_aside.from_row(chunk.first_row), {});
    } else if (grads.input.present()) {
      write_input_grad(group, chunk, from_input, maps.of_input, grads.input, group.direction == 1);
    }
  }
  if (group.direction == 0) group.zero_padding(grads.input, 0, plan.width);
  write({grads.h0, group.direction}, group.samples, size, state.hidden);
  write({grads.c0, group.direction}, group.samples, size, state.memory);
}

// Adds the reverse direction's share of the input's gradient to the other's.
void add_set_aside(const ScanPlan& plan, int64_t part, Matrix set_aside, const View& to) {
  Scratch scratch;
  const Matrix sum = new_matrix(1, plan.width, scratch);
  for_each_group(plan, part, 1, [&](const ScanGroup& group, Matrix) {
    group.for_each_row(group.all_steps(), to, [&](const Plane& plane, int64_t at, int64_t row) {
      read(plane, at, plan.width, sum.data);
      add(sum, set_aside.from_row(row), 1, plan.width);
      write(plane, at, plan.width, sum.data);
    });
    set_aside = set_aside.from_row(group.first_row[group.steps]);
  });
}

void run_parts(const ScanPlan& plan, const ScanOutputs& grad_outputs, const ScanInputs& grads) {
  const ScanInputs& call = plan.call;
  const Division& division = plan.division;
  Scratch shared;
  Direction maps[2];
  for (int direction = 0; direction < plan.directions; ++direction) {
    const CellWeights &weights = call.weights[direction], &wanted = grads.weights[direction];
    maps[direction] = {
        {weights.weight_ih, wanted.weight_ih, wanted.bias_ih, plan.use_of_input(), division.parts, shared},
        {weights.weight_hh, wanted.weight_hh, wanted.bias_hh, plan.use_of_state(), division.parts, shared}};
  }
  // Directions that run at once cannot both write the input's gradient.
  const Matrix set_aside =
      division.by_direction && grads.input.present() ? new_matrix(plan.rows, plan.width, shared) : Matrix{};
  const auto run_direction = [&](int64_t part, int direction) {
    Matrix rows = direction == 1 && set_aside.data ? set_aside.from_row(plan.first_row(part)) : Matrix{};
    maps[direction].of_input.start(part);
    maps[direction].of_state.start(part);
    for_each_group(plan, part, direction, [&](const ScanGroup& group, Matrix records) {
      with_cell(call.cell, [&](auto cell) {
        run_group<decltype(cell)>(group, part, maps[direction], records, grad_outputs, grads, rows);
      });
      if (rows.data) rows = rows.from_row(group.first_row[group.steps]);
    });
  };
  parallel(division.parts * (division.by_direction ? 2 : 1), division.workers, [&](int64_t task, Scratch&) {
    if (division.by_direction) return run_direction(task % division.parts, int(task / division.parts));
    if (!call.batch_sizes.present()) write_zeros(grads.gate, plan.samples[task], call.input.size[1]);
    for (int direction = 0; direction < plan.directions; ++direction) run_direction(task, direction);
  });
  if (set_aside.data) {
    parallel(division.parts, division.workers, [&](int64_t part, Scratch&) {
      add_set_aside(plan, part, set_aside.from_row(plan.first_row(part)), grads.input);
    });
  }
  for (int direction = 0; direction < plan.directions; ++direction) {
    maps[direction].of_input.write_gradients();
    maps[direction].of_state.write_gradients();
  }
}

void scan(const ScanInputs& call, const View& saved, const ScanOutputs& grad_outputs, const ScanInputs& grads) {
  Scratch shared;
  ScanPlan plan(call, saved, true, shared);
  plan.needs_initial_grad = grads.h0.present();
  plan.run([&] { run_parts(plan, grad_outputs, grads); });
}

}  // namespace

template <>
void backward(const GatedGRU& call, const Tensors& saved, const Tensors& grad_outputs, const GatedGRU& grads) {
  scan(ScanInputs(call, call), saved.at[0], {call, grad_outputs}, ScanInputs(call, grads));
}

template <>
void backward(const Recurrent& call, const Tensors& saved, const Tensors& grad_outputs, const Recurrent& grads) {
  scan(ScanInputs(call, call), saved.at[0], {call, grad_outputs}, ScanInputs(call, grads));
}

}  // namespace fastmc::FASTMC_ISA
