#include "cpu/kernels/entries.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/scan.h"

namespace fastmc::FASTMC_ISA {
namespace {

struct Direction {
  Linear of_input, of_state;
};

template <class CellType>
void run_group(const ScanGroup& group, const Direction& maps, Matrix records, const ScanOutputs& outputs) {
  const ScanPlan& plan = group.plan;
  const ScanInputs& call = plan.call;
  const int64_t members = group.samples.count, size = plan.size, column = group.direction * size;
  const int64_t most_rows = smaller(plan.kChunkRows, group.first_row[group.steps]);
  Scratch scratch;
  const Matrix hidden = gather({call.h0, group.direction}, group.samples, size, scratch);
  const Matrix memory = gather({call.c0, group.direction}, group.samples, size, scratch);
  const Matrix inputs = new_matrix(most_rows, plan.width, scratch);
  const Matrix from_input = new_projections(most_rows, plan.projection, scratch);
  const Matrix from_state = new_projections(members, plan.projection, scratch);
  const Matrix unsaved = new_matrix(members, plan.record_size, scratch);
  const Plane gate(call.gate);

  for (Chunk chunk{}; chunk.end < group.steps;) {
    chunk = group.chunk_from(chunk.end);
    group.read_inputs(chunk, inputs);
    maps.of_input.apply(chunk.rows, inputs, from_input, maps.of_input.bias);
    for (int64_t t = chunk.begin; t < chunk.end; ++t) {
      const int64_t running = group.running(t);
      const Matrix projected = from_input.from_row(group.first_row[t] - chunk.first_row);
      const Matrix record = records.data ? records.from_row(group.first_row[t]) : unsaved;
      const auto step = [=](int64_t m, float share) {
        return Step{size, whole_vectors(size), record[m], hidden[m], memory[m], projected[m], from_state[m], share};
      };
      maps.of_state.apply(running, hidden, from_state, CellType::kAddsProjections ? projected : maps.of_state.bias);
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
    Direction maps[2];
    for (int direction = 0; direction < plan.directions; ++direction) {
      const CellWeights& weights = call.weights[direction];
      const Direction& own = maps[direction] = {{weights.weight_ih, weights.bias_ih, plan.rows, shared},
                                                {weights.weight_hh, weights.bias_hh, plan.rows, shared}};
      if (decltype(cell)::kAddsProjections) add(own.of_input.bias, own.of_state.bias, 1, plan.projection);
    }
    parallel(plan.parts * plan.directions, plan.workers, [&](int64_t task, Scratch&) {
      for_each_group(plan, task % plan.parts, int(task / plan.parts), [&](const ScanGroup& group, Matrix records) {
        run_group<decltype(cell)>(group, maps[group.direction], records, outputs);
      });
    });
  });
}

}  // namespace

template <>
void forward(const GatedGRU& call, const Tensors& outputs, const Tensors& saved) {
  scan(ScanInputs(call), {call, outputs}, saved.at[0]);
}

template <>
void forward(const Recurrent& call, const Tensors& outputs, const Tensors& saved) {
  scan(ScanInputs(call), {call, outputs}, saved.at[0]);
}

}  // namespace fastmc::FASTMC_ISA
