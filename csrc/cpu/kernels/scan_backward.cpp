// The steps in reverse carry only the state's gradient. Each part sums the weights' gradients on its
// own, and the parts are then added in order.
#include "cpu/kernels/entries.h"
#include "cpu/kernels/scan.h"

namespace fastmc::FASTMC_ISA {
namespace {

// One of a cell's two linear maps, in one direction.
class Projection {
 public:
  Projection() = default;
  Projection(const ScanPlan& plan, const View& weight, const View& weight_grad, const View& bias_grad, Scratch& scratch)
      : packed(plan.few_rows() ? Right(borrow(weight, first_rows(plan.projection), weight.size[1], scratch))
                               : pack(weight, plan.projection, weight.size[1], scratch)),
        rows_(plan.projection),
        width_(weight.size[1]),
        parts_(plan.parts),
        weight_grad_(weight_grad),
        bias_grad_(bias_grad),
        sums_(scratch.take<Matrix>(parts_)),
        bias_sums_(zero_matrix(parts_, rows_, scratch)) {
    for (int64_t part = 0; part < parts_; ++part) sums_[part] = new_matrix(weight_grad_ ? width_ : 0, rows_, scratch);
  }

  void start(int64_t part) const {
    if (weight_grad_) write_zeros(sums_[part], first_rows(width_), whole_vectors(rows_));
  }

  // Adds the share of `count` rows, given the map's inputs and the gradients of its results.
  void accumulate(int64_t part, Matrix inputs, Matrix grads, int64_t count) const {
    if (weight_grad_) gemm({width_, rows_, count}, transposed(inputs), grads, sums_[part], sums_[part]);
    if (bias_grad_) add_column_sums(grads, count, rows_, bias_sums_[part]);
  }

  void write_gradients() const {
    write_transposed_sum(weight_grad_, rows_, width_, sums_, parts_);
    add_column_sums(bias_sums_.from_row(1), parts_ - 1, rows_, bias_sums_[0]);
    write(bias_grad_, 0, rows_, bias_sums_[0]);
  }

  Right packed;

 private:
  int64_t rows_, width_, parts_;
  Plane weight_grad_, bias_grad_;
  Matrix* sums_;  // by part, transposed: the long dimension wastes fewer lanes
  Matrix bias_sums_;
};

struct Direction {
  Projection of_input, of_state;
};

// The second direction adds to what the first one wrote.
void write_input_grad(const ScanGroup& group, const Chunk& chunk, Matrix from_input, Right weight, const View& to) {
  const int64_t width = group.plan.width;
  Scratch scratch;
  const Matrix rows = new_matrix(chunk.rows, width, scratch);
  if (group.direction) {
    group.for_each_row(chunk, to,
                       [=](const Plane& plane, int64_t at, int64_t row) { read(plane, at, width, rows[row]); });
  }
  gemm({chunk.rows, width, group.plan.projection}, from_input, weight, rows, group.direction ? rows : Matrix{});
  group.for_each_row(chunk, to,
                     [=](const Plane& plane, int64_t at, int64_t row) { write(plane, at, width, rows[row]); });
}

template <class CellType>
void run_group(const ScanGroup& group, int64_t part, const Direction& maps, Matrix records, const ScanOutputs& incoming,
               const ScanInputs& grads) {
  const ScanPlan& plan = group.plan;
  const int64_t size = plan.size, column = group.direction * size;
  const int64_t most_rows = smaller(plan.kChunkRows, group.first_row[group.steps]);
  Scratch scratch;
  const Matrix hidden = gather({incoming.last_h, group.direction}, group.samples, size, scratch);
  const Matrix memory = gather({incoming.last_c, group.direction}, group.samples, size, scratch);
  const Matrix inputs = new_matrix(most_rows, plan.width, scratch), given = new_matrix(most_rows, size, scratch);
  const Matrix from_state = new_matrix(most_rows, plan.projection + kLanes, scratch);
  const Matrix from_input =
      CellType::kAddsProjections ? from_state : new_matrix(most_rows, plan.projection + kLanes, scratch);
  const Plane gate(plan.call.gate), gate_grad(grads.gate);

  for (Chunk chunk{group.steps, 0, 0, 0}; chunk.begin > 0;) {
    chunk = group.chunk_until(chunk.begin);
    if (incoming.states.present()) {
      group.for_each_row(chunk, incoming.states, [=](const Plane& plane, int64_t at, int64_t row) {
        read(plane.from_column(column), at, size, given[row]);
      });
    }
    for (int64_t t = chunk.end - 1; t >= chunk.begin; --t) {
      const int64_t running = group.running(t), first = group.first_row[t] - chunk.first_row;
      const Matrix record = records.from_row(group.first_row[t]);
      if (incoming.states.present()) add(hidden, given.from_row(first), running, size);
      for (int64_t m = running - 1; m >= 0; --m) {
        const int64_t sample = group.samples[m], position = group.position(m, t);
        const Vec shares =
            CellType::backward({size, whole_vectors(size), record[m], hidden[m], memory[m], from_input[first + m],
                                from_state[first + m], gate ? read_one(gate, sample, position) : 1});
        if (gate_grad) write_one(gate_grad, sample, position, sum_of(shares));
      }
      gemm({running, size, plan.projection}, from_state.from_row(first), maps.of_state.packed, hidden, hidden);
    }
    maps.of_state.accumulate(part, records.from_row(chunk.first_row), from_state, chunk.rows);
    group.read_inputs(chunk, inputs);
    maps.of_input.accumulate(part, inputs, from_input, chunk.rows);
    if (grads.input.present()) write_input_grad(group, chunk, from_input, maps.of_input.packed, grads.input);
  }
  if (group.direction == 0) group.zero_padding(grads.input, 0, plan.width);
  write({grads.h0, group.direction}, group.samples, size, hidden);
  write({grads.c0, group.direction}, group.samples, size, memory);
}

void scan(const ScanInputs& call, const View& saved, const ScanOutputs& incoming, const ScanInputs& grads) {
  Scratch shared;
  const ScanPlan plan(call, saved, true, shared);
  Direction maps[2];
  for (int direction = 0; direction < plan.directions; ++direction) {
    const CellWeights &weights = call.weights[direction], &wanted = grads.weights[direction];
    maps[direction] = {{plan, weights.weight_ih, wanted.weight_ih, wanted.bias_ih, shared},
                       {plan, weights.weight_hh, wanted.weight_hh, wanted.bias_hh, shared}};
  }
  parallel(plan.parts, plan.workers, [&](int64_t part, Scratch&) {
    write_zeros(grads.gate, plan.samples[part], call.input.size[1]);
    for (int direction = 0; direction < plan.directions; ++direction) {
      maps[direction].of_input.start(part);
      maps[direction].of_state.start(part);
      for_each_group(plan, part, direction, [&](const ScanGroup& group, Matrix records) {
        with_cell(call.cell, [&](auto cell) {
          run_group<decltype(cell)>(group, part, maps[direction], records, incoming, grads);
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
void backward(const GatedGru& call, const Tensors& saved, const Tensors& incoming, const GatedGru& grads) {
  scan(ScanInputs(call), saved.at[0], {call, incoming}, ScanInputs(grads));
}

template <>
void backward(const Recurrent& call, const Tensors& saved, const Tensors& incoming, const Recurrent& grads) {
  scan(ScanInputs(call), saved.at[0], {call, incoming}, ScanInputs(grads));
}

}  // namespace fastmc::FASTMC_ISA
