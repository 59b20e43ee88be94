// The forward pass of masked and variable-length attention. masked_attention.h has the formulas and the division of
// work.
#include "cpu/attention/masked_attention.h"
#include "cpu/entries.h"

namespace fastmc::FASTMC_ISA {
namespace {

// Computes all of a tile's weights at once. This serves exact products with few keys, and any call that returns its
// weights.
void attend_unblocked(const AttentionTask& task, const QueryTile& tile, Matrix transposed_queries, Plane output,
                      Plane weights_out, Scratch& scratch) {
  const Matrix weights = new_matrix(tile.keys.count, tile.rows.count, scratch);
  const SoftmaxStats stats = task.compute_exponentials(tile, tile.keys, transposed_queries, weights);
  for (int64_t lane = 0; lane < tile.rows.count; lane += kLanes) {
    multiply_columns(weights.from_column(lane), tile.keys.count, softmax_scale(stats.row_sum[lane / kLanes]));
  }
  task.apply_dropout(tile, tile.keys, weights);
  write_tile(weights_out, tile.rows, task.visibility.positions(tile.keys), task.problem.key_length, weights);
  gemm_into(output, tile.rows, task.problem.value_width, tile.keys.count, transposed(weights),
            task.value.from_row(tile.keys.begin));
}

// Takes a tile's keys in blocks, with an online softmax: the sums so far are rescaled whenever a block raises a query's
// maximum. The output is accumulated transposed, so that each query's factor applies to one lane.
void attend_in_blocks(const AttentionTask& task, const QueryTile& tile, Matrix transposed_queries, Plane output,
                      Scratch& scratch) {
  const int64_t lanes = tile.rows.count, value_width = task.problem.value_width;
  const Matrix weights = new_matrix(kKeyBlock, lanes, scratch), result = zero_matrix(value_width, lanes, scratch);
  const Multiplier& multiplier = task.problem.multiplier;
  SoftmaxStats running;
  for (int v = 0; v < running.kVectors; ++v) running.row_max[v] = splat(-kInfinity), running.row_sum[v] = Vec{};

  for (int64_t first = 0; first < tile.keys.count; first += kKeyBlock) {
    const KeyRange block = tile.keys.block(first, kKeyBlock);
    Prefetcher prefetcher;
    prefetch_block(prefetcher, task.value, block);
    prefetch_block(prefetcher, task.key, tile.keys.block(first + kKeyBlock, kKeyBlock));
    const SoftmaxStats stats = task.compute_exponentials(tile, block, transposed_queries, weights, &running);
    for (int64_t lane = 0, v = 0; lane < lanes; lane += kLanes, ++v) {
      const Vec rescale = exp(running.row_max[v] - softmax_shift(stats.row_max[v]));
      if (reduce_max(1 - rescale) > 0) multiply_columns(result.from_column(lane), value_width, rescale);
      running.row_max[v] = stats.row_max[v];
      running.row_sum[v] = running.row_sum[v] * rescale + stats.row_sum[v];
    }
    task.apply_dropout(tile, block, weights);
    Scratch block_scratch;
    multiplier.multiply({value_width, lanes, block.count},
                        multiplier.left_from(task.left_transposed_value, block.begin),
                        multiplier.right(weights, block.count, lanes, block_scratch), result, result);
  }
  for (int64_t lane = 0; lane < lanes; lane += kLanes) {
    multiply_columns(result.from_column(lane), value_width, softmax_scale(running.row_sum[lane / kLanes]));
  }
  const Matrix rows = new_matrix(lanes, value_width, scratch);
  read_transposed(result, first_rows(value_width), lanes, rows);
  write(output, tile.rows, value_width, rows);
}

void attend(const AttentionProblem& problem, const AttentionOutputs& outputs) {
  const MaskedAttention& call = problem.call;
  const View &output = outputs.output, &weights = outputs.weights;
  if (problem.has_single_keys()) return attend_single_key(problem, outputs);
  // With so few queries, most of a tile's lanes would be idle.
  if (problem.max_queries <= kLanes / 4 && !call.need_weights && !call.seed.present()) return decode(problem, output);
  const auto run_task = [&](int64_t index, Scratch& scratch) {
    AttentionTask task(problem, index);
    Prefetcher prefetcher;
    task.prefetch_first_rows(prefetcher, {&output}, {});
    if (index + 1 < problem.task_count()) {
      AttentionTask(problem, index + 1).prefetch_first_rows(prefetcher, {&call.query}, {&call.key, &call.value});
    }
    task.load_keys(false, scratch);
    task.for_each_tile([&](const QueryTile& tile) {
      const auto of_head = [&](const View& tensor) { return Plane(tensor, task.sample, tile.head); };
      Scratch tile_scratch;
      const Matrix transposed_queries =
          problem.multiplier.right_transposed(of_head(call.query), tile.rows, problem.width, tile_scratch);
      if (problem.multiplier.rounds() || (tile.keys.count > kMaxUnblockedKeys && !call.need_weights)) {
        attend_in_blocks(task, tile, transposed_queries, of_head(output), tile_scratch);
      } else {
        attend_unblocked(task, tile, transposed_queries, of_head(output), of_head(weights), tile_scratch);
      }
    });
    task.zero_padded_queries(output, problem.value_width);
    task.zero_padded_queries(weights, problem.key_length);
  };
  parallel(problem.task_count(), problem.workers, run_task, problem.is_uneven);
}

}  // namespace

template <>
void forward(const MaskedAttention& call, const Tensors& outputs, const Tensors&) {
  Scratch shared_scratch;
  attend(AttentionProblem(call, shared_scratch), AttentionOutputs(outputs));
}

template <>
void forward(const VarlenAttn& call, const Tensors& outputs, const Tensors&) {
  Scratch shared_scratch;
  const MaskedAttention as_masked = as_one_sample(call);
  attend(AttentionProblem(call, as_masked, shared_scratch), as_one_sample(AttentionOutputs(outputs)));
}

}  // namespace fastmc::FASTMC_ISA
