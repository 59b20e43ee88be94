// The backward pass of gated_gru and of one layer of a recurrent module. A task takes its chunks from last to first.
// The time loop carries only the state's gradient, and leaves the gradients dx and du of the chunk's projections. The
// rest is three products for each chunk:
//
//   dW_hh += du^T h,   dW_ih += dx^T input,   d input = dx W_ih
//
// Here h is each step's previous state, from the saved records. The biases' gradients are the column sums of du and dx.
#include "cpu/recurrent/time_loop.h"

namespace fastmc::FASTMC_ISA {
namespace {

struct DirectionLayers {
  LinearBackward input_layer, hidden_layer, output_layer;
  bool is_projected;

  template <class Visit>
  void for_each(Visit visit) const {
    visit(input_layer), visit(hidden_layer);
    if (is_projected) visit(output_layer);
  }
};

// Writes the input's gradient for one chunk. With `accumulates`, it is added to what the other direction wrote.
void write_input_grad(const ScanGroup& group, const Chunk& chunk, Matrix dx, const LinearBackward& input_layer,
                      const View& to, bool accumulates) {
  const int64_t width = to.size[2];
  Scratch scratch;
  const Matrix rows = new_matrix(chunk.rows, width, scratch);
  if (accumulates) group.read_rows(chunk, to, 0, width, rows);
  input_layer.input_gradient(chunk.rows, dx, rows, accumulates ? rows : Matrix{});
  group.write_rows(chunk, to, width, rows);
}

// If `deferred_grad` is not empty, the input's gradient goes there, by the group's rows, instead of into the tensor.
void run_group(const ScanProblem& problem, const ScanGroup& group, int64_t part, const DirectionLayers& layers,
               Matrix records, const ScanOutputs& grad_outputs, const ScanInputs& grads, Matrix deferred_grad) {
  const int64_t output_size = problem.output_size, column = group.direction * output_size;
  const int64_t max_rows = smaller(problem.kChunkRows, group.first_row[group.steps]);
  Scratch scratch;
  const State state_grad = read_state(problem, group, grad_outputs.last_h, grad_outputs.last_c, scratch);
  const Matrix inputs = new_matrix(max_rows, problem.input_size, scratch);
  const Matrix grad_states =
      grad_outputs.states.present() || problem.is_projected ? new_matrix(max_rows, output_size, scratch) : Matrix{};
  const Matrix du = new_matrix(max_rows, problem.projection_size + kLanes, scratch);
  const Matrix dx =
      problem.call.cell.adds_projections ? du : new_matrix(max_rows, problem.projection_size + kLanes, scratch);
  const Plane gate(problem.call.gate), gate_grad(grads.gate);

  for (Chunk chunk{group.steps, 0, 0, 0}; chunk.begin > 0;) {
    chunk = group.chunk_until(chunk.begin);
    if (grad_states.data) group.read_rows(chunk, grad_outputs.states, column, output_size, grad_states);
    const ChunkBuffers rows{dx, du, records.from_row(chunk.first_row)};
    const Chunk next = group.chunk_until(chunk.begin);
    Prefetcher prefetcher;
    prefetch_records(prefetcher, records, next);
    run_steps_backward(
        problem, group, chunk, {layers.hidden_layer, problem.is_projected ? &layers.output_layer : nullptr}, state_grad,
        grad_states, rows,
        [&](int64_t m, int64_t t) { return gate ? read_one(gate, group.samples[m], group.position(m, t)) : 1; },
        [&](int64_t m, int64_t t, float grad) {
          if (gate_grad) write_one(gate_grad, group.samples[m], group.position(m, t), grad);
        },
        {{problem.call.input, chunk}, {grads.input, chunk}, {grad_outputs.states, next}});
    layers.hidden_layer.accumulate(part, chunk.rows, problem.previous_output(rows.records), du);
    if (problem.is_projected)
      layers.output_layer.accumulate(part, chunk.rows, problem.new_hidden(rows.records), grad_states);
    group.read_rows(chunk, problem.call.input, 0, problem.input_size, inputs);
    layers.input_layer.accumulate(part, chunk.rows, inputs, dx);
    if (deferred_grad.data) {
      layers.input_layer.input_gradient(chunk.rows, dx, deferred_grad.from_row(chunk.first_row), {});
    } else if (grads.input.present()) {
      write_input_grad(group, chunk, dx, layers.input_layer, grads.input, group.direction == 1);
    }
  }
  if (group.direction == 0) group.zero_padding(grads.input, 0, problem.input_size);
  write({grads.h0, group.direction}, group.samples, output_size, state_grad.output);
  write({grads.c0, group.direction}, group.samples, problem.hidden_size, state_grad.cell_state);
}

// Adds the reverse direction's deferred input gradient to the one that the forward direction wrote.
void add_deferred_grad(const ScanProblem& problem, int64_t part, Matrix deferred_grad, const View& to) {
  Scratch scratch;
  const Matrix sum = new_matrix(1, problem.input_size, scratch);
  for_each_group(problem, part, 1, [&](const ScanGroup& group, Matrix) {
    group.for_each_row(group.all_steps(), to, [&](const Plane& plane, int64_t position, int64_t row) {
      read(plane, position, problem.input_size, sum.data);
      add(sum, deferred_grad.from_row(row), 1, problem.input_size);
      write(plane, position, problem.input_size, sum.data);
    });
    deferred_grad = deferred_grad.from_row(group.first_row[group.steps]);
  });
}

void run_parts(const ScanProblem& problem, const ScanOutputs& grad_outputs, const ScanInputs& grads) {
  const ScanInputs& call = problem.call;
  const Division& division = problem.division;
  Scratch shared_scratch;
  DirectionLayers layers[2];
  for (int direction = 0; direction < problem.directions; ++direction) {
    const CellWeights &weights = call.weights[direction], &weight_grads = grads.weights[direction];
    layers[direction] = {{weights.weight_ih, weight_grads.weight_ih, weight_grads.bias_ih, problem.input_weight_use(),
                          division.parts, shared_scratch},
                         {weights.weight_hh, weight_grads.weight_hh, weight_grads.bias_hh, problem.hidden_weight_use(),
                          division.parts, shared_scratch},
                         {},
                         problem.is_projected};
    if (!problem.is_projected) continue;
    layers[direction].output_layer = {call.weight_hr[direction],
                                      grads.weight_hr[direction],
                                      {},
                                      problem.hidden_weight_use(),
                                      division.parts,
                                      shared_scratch};
  }
  // Directions that run at once cannot both write the input's gradient, so the reverse one defers its share.
  const Matrix deferred_grad = division.by_direction && grads.input.present()
                                   ? new_matrix(problem.rows, problem.input_size, shared_scratch)
                                   : Matrix{};
  const auto run_direction = [&](int64_t part, int direction) {
    Matrix rows = direction == 1 && deferred_grad.data ? deferred_grad.from_row(problem.first_row(part)) : Matrix{};
    layers[direction].for_each([&](const LinearBackward& layer) { layer.start_part(part); });
    for_each_group(problem, part, direction, [&](const ScanGroup& group, Matrix records) {
      run_group(problem, group, part, layers[direction], records, grad_outputs, grads, rows);
      if (rows.data) rows = rows.from_row(group.first_row[group.steps]);
    });
  };
  parallel(division.parts * (division.by_direction ? 2 : 1), division.workers, [&](int64_t task, Scratch&) {
    if (division.by_direction) return run_direction(task % division.parts, int(task / division.parts));
    if (!call.batch_sizes.present()) write_zeros(grads.gate, problem.samples[task], call.input.size[1]);
    for (int direction = 0; direction < problem.directions; ++direction) run_direction(task, direction);
  });
  if (deferred_grad.data) {
    parallel(division.parts, division.workers, [&](int64_t part, Scratch&) {
      add_deferred_grad(problem, part, deferred_grad.from_row(problem.first_row(part)), grads.input);
    });
  }
  for (int direction = 0; direction < problem.directions; ++direction) {
    layers[direction].for_each([](const LinearBackward& layer) { layer.write_gradients(); });
  }
}

}  // namespace

void scan_backward(const ScanInputs& call, const View& saved, const ScanOutputs& grad_outputs,
                   const ScanInputs& grads) {
  Scratch shared_scratch;
  ScanProblem problem(call, saved, true, shared_scratch);
  problem.needs_initial_grad = grads.h0.present();
  problem.run([&] { run_parts(problem, grad_outputs, grads); });
}

}  // namespace fastmc::FASTMC_ISA
