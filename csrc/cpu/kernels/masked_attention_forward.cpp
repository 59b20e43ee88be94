#include "cpu/kernels/entries.h"
#include "cpu/kernels/masked_attention.h"

namespace fastmc::FASTMC_ISA {
namespace {

void attend_strip(const AttentionTask& task, int64_t head, Positions rows, Plane output, Plane weights_out) {
  const AttentionPlan& plan = task.plan;
  const Positions visible = task.visible_keys(rows);
  Scratch scratch;
  const Matrix query_transposed = new_matrix(plan.width, rows.count, scratch);
  read_transposed(Plane(plan.call.query, task.sample, head), rows, plan.width, query_transposed);
  const Matrix weights = task.softmax_strip(head, rows, query_transposed, scratch);
  if (plan.call.seed.present()) task.apply_dropout(head, rows, weights, weights);
  write_strip(weights_out, rows, visible, plan.key_length, weights);
  gemm_into(output, rows, plan.value_width, visible.count, transposed(weights), task.value);
}

}  // namespace

template <>
void forward(const MaskedAttention& call, const Tensors& outputs, const Tensors&) {
  Scratch shared;
  const AttentionPlan plan(call, shared);
  const AttentionOutputs named(outputs);
  const View &output = named.output, &weights = named.weights;
  // So few queries would leave most of a strip's lanes idle.
  if (plan.query_length <= kLanes / 4 && !call.need_weights && !call.seed.present()) return decode(plan, output);
  parallel(plan.task_count(), plan.workers, [&](int64_t index, Scratch& scratch) {
    AttentionTask task(plan, index);
    Lookahead ahead;
    task.expect(ahead, {&output}, {});
    if (index + 1 < plan.task_count())
      AttentionTask(plan, index + 1).expect(ahead, {&call.query}, {&call.key, &call.value});
    task.load_keys(scratch);
    task.for_each_strip([&](int64_t head, Positions rows) {
      attend_strip(task, head, rows, {output, task.sample, head}, {weights, task.sample, head});
    });
    task.zero_padded_queries(output, plan.value_width);
    task.zero_padded_queries(weights, plan.key_length);
  });
}

}  // namespace fastmc::FASTMC_ISA
