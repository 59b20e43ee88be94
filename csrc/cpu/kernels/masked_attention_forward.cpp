#include "cpu/kernels/entries.h"
#include "cpu/kernels/masked_attention.h"

namespace fastmc::FASTMC_ISA {
namespace {

// All of the strip's weights at once.
void attend_whole(const AttentionTask& task, const Strip& strip, Matrix transposed_queries, Plane output,
                  Plane weights_out, Scratch& scratch) {
  const Matrix weights = new_matrix(strip.keys.count, strip.rows.count, scratch);
  const SoftmaxTerms terms = task.exponentials(strip, strip.keys, transposed_queries, weights);
  for (int64_t lane = 0; lane < strip.rows.count; lane += kLanes) {
    multiply_down(weights.from_column(lane), strip.keys.count, softmax_scale(terms.sum[lane / kLanes]));
  }
  task.apply_dropout(strip, strip.keys, weights);
  write_strip(weights_out, strip.rows, task.visibility.positions(strip.keys), task.plan.key_length, weights);
  gemm_into(output, strip.rows, task.plan.value_width, strip.keys.count, transposed(weights),
            task.value.from_row(strip.keys.begin));
}

// The online softmax: the sums of the blocks so far shrink whenever a later block has a larger score. The result is
// kept transposed, so that each query's factor applies to one lane.
void attend_in_blocks(const AttentionTask& task, const Strip& strip, Matrix transposed_queries, Plane output,
                      Scratch& scratch) {
  const int64_t lanes = strip.rows.count, value_width = task.plan.value_width;
  const Matrix weights = new_matrix(kKeyBlock, lanes, scratch), result = zero_matrix(value_width, lanes, scratch);
  SoftmaxTerms total;
  for (int v = 0; v < total.kVectors; ++v) total.row_max[v] = splat(-kInfinity), total.sum[v] = Vec{};

  for (int64_t first = 0; first < strip.keys.count; first += kKeyBlock) {
    const KeyRange block = strip.keys.block(first, kKeyBlock);
    Lookahead ahead;
    expect_rows(ahead, task.value, block);
    expect_rows(ahead, task.key, strip.keys.block(first + kKeyBlock, kKeyBlock));
    const SoftmaxTerms terms = task.exponentials(strip, block, transposed_queries, weights, &total);
    for (int64_t lane = 0, v = 0; lane < lanes; lane += kLanes, ++v) {
      const Vec shrink = exp(total.row_max[v] - softmax_shift(terms.row_max[v]));
      if (max_of(1 - shrink) > 0) multiply_down(result.from_column(lane), value_width, shrink);
      total.row_max[v] = terms.row_max[v];
      total.sum[v] = total.sum[v] * shrink + terms.sum[v];
    }
    task.apply_dropout(strip, block, weights);
    gemm({value_width, lanes, block.count}, transposed(task.value.from_row(block.begin)), weights, result, result);
  }
  for (int64_t lane = 0; lane < lanes; lane += kLanes) {
    multiply_down(result.from_column(lane), value_width, softmax_scale(total.sum[lane / kLanes]));
  }
  const Matrix rows = new_matrix(lanes, value_width, scratch);
  read_transposed(result, first_rows(value_width), lanes, rows);
  write(output, strip.rows, value_width, rows);
}

void attend(const AttentionPlan& plan, const AttentionOutputs& outputs) {
  const MaskedAttention& call = plan.call;
  const View &output = outputs.output, &weights = outputs.weights;
  if (plan.has_single_keys()) return attend_single_key(plan, outputs);
  // So few queries would leave most of a strip's lanes idle.
  if (plan.most_queries <= kLanes / 4 && !call.need_weights && !call.seed.present()) return decode(plan, output);
  const auto run_task = [&](int64_t index, Scratch& scratch) {
    AttentionTask task(plan, index);
    Lookahead ahead;
    task.expect(ahead, {&output}, {});
    if (index + 1 < plan.task_count())
      AttentionTask(plan, index + 1).expect(ahead, {&call.query}, {&call.key, &call.value});
    task.load_keys(scratch);
    task.for_each_strip([&](const Strip& strip) {
      const auto of_head = [&](const View& tensor) { return Plane(tensor, task.sample, strip.head); };
      Scratch own;
      const Matrix transposed_queries = new_matrix(plan.width, strip.rows.count, own);
      read_transposed(of_head(call.query), strip.rows, plan.width, transposed_queries);
      if (strip.keys.count > kLongStrip && !call.need_weights) {
        attend_in_blocks(task, strip, transposed_queries, of_head(output), own);
      } else {
        attend_whole(task, strip, transposed_queries, of_head(output), of_head(weights), own);
      }
    });
    task.zero_padded_queries(output, plan.value_width);
    task.zero_padded_queries(weights, plan.key_length);
  };
  parallel(plan.task_count(), plan.workers, run_task, plan.is_uneven);
}

}  // namespace

template <>
void forward(const MaskedAttention& call, const Tensors& outputs, const Tensors&) {
  Scratch shared;
  attend(AttentionPlan(call, shared), AttentionOutputs(outputs));
}

template <>
void forward(const VarlenAttn& call, const Tensors& outputs, const Tensors&) {
  Scratch shared;
  const MaskedAttention whole = as_one_sample(call);
  attend(AttentionPlan(call, whole, shared), as_one_sample(AttentionOutputs(outputs)));
}

}  // namespace fastmc::FASTMC_ISA
