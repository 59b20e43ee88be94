#include "cpu/kernels/entries.h"
#include "cpu/kernels/scan.h"

namespace fastmc::FASTMC_ISA {
namespace {

struct PackedWeights {
  Right on_input, on_state;
  Matrix input_bias, state_bias;  // one row each, repeated
};

PackedWeights pack_weights(const ScanPlan& plan, const CellWeights& weights, Scratch& scratch) {
  return {pack_transposed(weights.weight_ih, plan.width, plan.projection, scratch),
          pack_transposed(weights.weight_hh, plan.size, plan.projection, scratch),
          {gather(weights.bias_ih, first_rows(1), plan.projection, scratch).data, 0},
          {gather(weights.bias_hh, first_rows(1), plan.projection, scratch).data, 0}};
}

// Cells read up to a vector past a projection's end, and what they read reaches the records.
Matrix new_projections(const ScanPlan& plan, int64_t rows, Scratch& scratch) {
  const Matrix matrix = new_matrix(rows, plan.projection + kLanes, scratch);
  for (int64_t row = 0; row < rows; ++row) store(matrix[row] + whole_vectors(plan.projection), Vec{});
  return matrix;
}

template <class CellType>
void run_group(const ScanGroup& group, const PackedWeights& weights, Matrix records, const ScanOutputs& outputs) {
  const ScanPlan& plan = group.plan;
  const ScanInputs& call = plan.call;
  const int64_t members = group.samples.count, size = plan.size, column = group.direction * size;
  const int64_t most_rows = smaller(plan.kChunkRows, group.first_row[group.steps]);
  Scratch scratch;
  const Matrix hidden = gather({call.h0, group.direction}, group.samples, size, scratch);
  const Matrix memory = gather({call.c0, group.direction}, group.samples, size, scratch);
  const Matrix inputs = new_matrix(most_rows, plan.width, scratch);
  const Matrix from_input = new_projections(plan, most_rows, scratch),
               from_state = new_projections(plan, members, scratch);
  const Matrix unsaved = new_matrix(members, plan.record_size, scratch);
  const Plane gate(call.gate);

  for (Chunk chunk{}; chunk.end < group.steps;) {
    chunk = group.chunk_from(chunk.end);
    group.read_inputs(chunk, inputs);
    gemm({chunk.rows, plan.projection, plan.width}, inputs, weights.on_input, from_input, weights.input_bias);
    for (int64_t t = chunk.begin; t < chunk.end; ++t) {
      const int64_t running = group.running(t);
      const Matrix projected = from_input.from_row(group.first_row[t] - chunk.first_row);
      const Matrix record = records.data ? records.from_row(group.first_row[t]) : unsaved;
      const auto step = [=](int64_t m, float share) {
        return Step{size, whole_vectors(size), record[m], hidden[m], memory[m], projected[m], from_state[m], share};
      };
      gemm({running, plan.projection, size}, hidden, weights.on_state, from_state,
           CellType::kAddsProjections ? projected : weights.state_bias);
      for (int64_t m = 0; m < running; ++m) CellType::open_gates(step(m, 1));
      for (int64_t m = 0; m < running; ++m) {
        CellType::advance(step(m, gate ? read_one(gate, group.samples[m], group.position(m, t)) : 1));
      }
      for (int64_t m = 0; outputs.states.present() && m < running; ++m) {
        write(Plane(outputs.states, group.samples[m]).from_column(column), group.position(m, t), size, hidden[m]);
      }
    }
  }
  group.zero_padding(outputs.states, column, size);
  write({outputs.last_h, group.direction}, group.samples, size, hidden);
  write({outputs.last_c, group.direction}, group.samples, size, memory);
}

void scan(const ScanInputs& call, const ScanOutputs& outputs, const View& saved) {
  Scratch shared;
  const ScanPlan plan(call, saved, false, shared);
  with_cell(call.cell, [&](auto cell) {
    PackedWeights weights[2];
    for (int direction = 0; direction < plan.directions; ++direction) {
      PackedWeights& packed = weights[direction] = pack_weights(plan, call.weights[direction], shared);
      if (decltype(cell)::kAddsProjections) add(packed.input_bias, packed.state_bias, 1, plan.projection);
    }
    parallel(plan.parts * plan.directions, plan.workers, [&](int64_t task, Scratch&) {
      for_each_group(plan, task % plan.parts, int(task / plan.parts), [&](const ScanGroup& group, Matrix records) {
        run_group<decltype(cell)>(group, weights[group.direction], records, outputs);
      });
    });
  });
}

}  // namespace

template <>
void forward(const GatedGru& call, const Tensors& outputs, const Tensors& saved) {
  scan(ScanInputs(call), {call, outputs}, saved.at[0]);
}

template <>
void forward(const Recurrent& call, const Tensors& outputs, const Tensors& saved) {
  scan(ScanInputs(call), {call, outputs}, saved.at[0]);
}

}  // namespace fastmc::FASTMC_ISA
