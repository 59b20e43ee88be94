// The forward pass of gated_gru and of one layer of a recurrent module. A task takes one part in one direction. For
// each chunk, it computes the input projection x = input W_ih^T + b_ih as one product, and then runs the time loop.
#include "cpu/recurrent/time_loop.h"

namespace fastmc::FASTMC_ISA {
namespace {

struct DirectionLayers {
  Linear input_layer, hidden_layer, output_layer;
};

void run_group(const ScanProblem& problem, const ScanGroup& group, const DirectionLayers& layers, Matrix records,
               const ScanOutputs& outputs) {
  const ScanInputs& call = problem.call;
  const int64_t members = group.samples.count, output_size = problem.output_size;
  const int64_t column = group.direction * output_size;
  const int64_t max_rows = smaller(problem.kChunkRows, group.first_row[group.steps]);
  Scratch scratch;
  const State state = read_state(problem, group, call.h0, call.c0, scratch);
  const Matrix inputs = new_matrix(max_rows, problem.input_size, scratch);
  ChunkBuffers rows{new_projections(max_rows, problem.projection_size, scratch),
                    new_projections(members, problem.projection_size, scratch),
                    records.data ? records : new_matrix(members, problem.record_size, scratch),
                    records.data != nullptr};
  const Plane gate(call.gate);

  for (Chunk chunk{}; chunk.end < group.steps;) {
    chunk = group.chunk_from(chunk.end);
    group.read_rows(chunk, call.input, 0, problem.input_size, inputs);
    layers.input_layer.apply(chunk.rows, inputs, rows.input_proj, layers.input_layer.bias);
    if (records.data) rows.records = records.from_row(chunk.first_row);
    const Chunk next = group.chunk_from(chunk.end);
    Prefetcher prefetcher;
    prefetch_records(prefetcher, records, next);
    run_steps(
        problem, group, chunk, {layers.hidden_layer, problem.is_projected ? &layers.output_layer : nullptr}, state,
        rows, [&](int64_t m, int64_t t) { return gate ? read_one(gate, group.samples[m], group.position(m, t)) : 1; },
        [&](int64_t m, int64_t t) {
          if (!outputs.states.present()) return;
          write(Plane(outputs.states, group.samples[m]).from_column(column), group.position(m, t), output_size,
                state.output[m]);
        },
        {{call.input, next}, {outputs.states, next}});
  }
  group.zero_padding(outputs.states, column, output_size);
  write({outputs.last_h, group.direction}, group.samples, output_size, state.output);
  write({outputs.last_c, group.direction}, group.samples, problem.hidden_size, state.cell_state);
}

}  // namespace

void scan_forward(const ScanInputs& call, const ScanOutputs& outputs, const View& saved) {
  Scratch shared_scratch;
  const ScanProblem problem(call, saved, false, shared_scratch);
  problem.run([&] {
    Scratch scratch;
    DirectionLayers layers[2];
    for (int direction = 0; direction < problem.directions; ++direction) {
      const CellWeights& weights = call.weights[direction];
      const DirectionLayers& direction_layers = layers[direction] = {
          {weights.weight_ih, weights.bias_ih, problem.input_weight_use(), scratch},
          {weights.weight_hh, weights.bias_hh, problem.hidden_weight_use(), scratch},
          problem.is_projected ? Linear(call.weight_hr[direction], {}, problem.hidden_weight_use(), scratch)
                               : Linear()};
      // An LSTM uses only the sum of its two projections, so both biases are added with the input's.
      if (call.cell.adds_projections) {
        add(direction_layers.input_layer.bias, direction_layers.hidden_layer.bias, 1, problem.projection_size);
      }
    }
    const int64_t parts = problem.division.parts;
    parallel(parts * problem.directions, problem.division.workers, [&](int64_t task, Scratch&) {
      for_each_group(problem, task % parts, int(task / parts), [&](const ScanGroup& group, Matrix records) {
        run_group(problem, group, layers[group.direction], records, outputs);
      });
    });
  });
}

}  // namespace fastmc::FASTMC_ISA
