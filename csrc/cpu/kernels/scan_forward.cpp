#include "cpu/kernels/entries.h"
#include "cpu/kernels/time_loop.h"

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
  const State state{
      gather({call.h0, group.direction}, group.samples, size, scratch),
      call.cell == Cell::kLstm ? gather({call.c0, group.direction}, group.samples, size, scratch) : Matrix{}};
  const Matrix inputs = new_matrix(most_rows, plan.width, scratch);
  StepRows rows{new_projections(most_rows, plan.projection, scratch),
                new_projections(members, plan.projection, scratch),
                records.data ? records : new_matrix(members, plan.record_size, scratch), records.data != nullptr};
  const Plane gate(call.gate);

  for (Chunk chunk{}; chunk.end < group.steps;) {
    chunk = group.chunk_from(chunk.end);
    group.read_inputs(chunk, inputs);
    maps.of_input.apply(chunk.rows, inputs, rows.from_input, maps.of_input.bias);
    if (records.data) rows.records = records.from_row(chunk.first_row);
    run_steps<CellType>(
        group, chunk, maps.of_state, state, rows,
        [&](int64_t m, int64_t t) { return gate ? read_one(gate, group.samples[m], group.position(m, t)) : 1; },
        [&](int64_t m, int64_t t) {
          if (!outputs.states.present()) return;
          write(Plane(outputs.states, group.samples[m]).from_column(column), group.position(m, t), size,
                state.hidden[m]);
        });
  }
  group.zero_padding(outputs.states, column, size);
  write({outputs.last_h, group.direction}, group.samples, size, state.hidden);
  write({outputs.last_c, group.direction}, group.samples, size, state.memory);
}

void scan(const ScanInputs& call, const ScanOutputs& outputs, const View& saved) {
  Scratch shared;
  const ScanPlan plan(call, saved, false, shared);
  plan.run([&] {
    Scratch scratch;
    Direction maps[2];
    for (int direction = 0; direction < plan.directions; ++direction) {
      const CellWeights& weights = call.weights[direction];
      const Direction& own = maps[direction] = {{weights.weight_ih, weights.bias_ih, plan.use_of_input(), scratch},
                                                {weights.weight_hh, weights.bias_hh, plan.use_of_state(), scratch}};
      if (call.cell == Cell::kLstm) add(own.of_input.bias, own.of_state.bias, 1, plan.projection);
    }
    const int64_t parts = plan.division.parts;
    parallel(parts * plan.directions, plan.division.workers, [&](int64_t task, Scratch&) {
      for_each_group(plan, task % parts, int(task / parts), [&](const ScanGroup& group, Matrix records) {
        with_cell(call.cell,
                  [&](auto cell) { run_group<decltype(cell)>(group, maps[group.direction], records, outputs); });
      });
    });
  });
}

}  // namespace

template <>
void forward(const GatedGRU& call, const Tensors& outputs, const Tensors& saved) {
  scan(ScanInputs(call, call), {call, outputs}, saved.at[0]);
}

template <>
void forward(const Recurrent& call, const Tensors& outputs, const Tensors& saved) {
  scan(ScanInputs(call, call), {call, outputs}, saved.at[0]);
}

}  // namespace fastmc::FASTMC_ISA
