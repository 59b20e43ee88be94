// With P the weights before dropout and W those after:
//   dV = W^T dO,  dS = softmax'(P, dropout(dO V^T + dW)),  dK = scale * dS^T Q,  dQ = scale * dS K
//
// A task owns its keys' gradients, so nothing is added across threads in an unknown order.
#include "cpu/kernels/entries.h"
#include "cpu/kernels/masked_attention.h"

namespace fastmc::FASTMC_ISA {
namespace {

struct KeyGrads {
  Matrix key, value;  // empty where not wanted
};

KeyGrads zero_key_grads(const AttentionTask& task, const MaskedAttention& grads, Scratch& scratch) {
  return {grads.key.present() ? zero_matrix(task.keys.count, task.plan.width, scratch) : Matrix{},
          grads.value.present() ? zero_matrix(task.keys.count, task.plan.value_width, scratch) : Matrix{}};
}

void write_key_grads(const AttentionTask& task, const MaskedAttention& grads, KeyGrads sums) {
  write({grads.key, task.sample, task.key_head}, task.keys.kept(), task.plan.width, sums.key);
  write({grads.value, task.sample, task.key_head}, task.keys.kept(), task.plan.value_width, sums.value);
  task.zero_padded_keys(grads.key, task.plan.width);
  task.zero_padded_keys(grads.value, task.plan.value_width);
}

void strip_backward(const AttentionTask& task, int64_t head, Positions rows, const AttentionOutputs& grad_outputs,
                    const MaskedAttention& grads, KeyGrads sums) {
  const AttentionPlan& plan = task.plan;
  const Positions visible = task.visible_keys(rows), all = first_rows(rows.count);
  const auto of_head = [&](const View& tensor) { return Plane(tensor, task.sample, head); };
  Scratch scratch;
  const Matrix query = borrow(of_head(plan.call.query), rows, plan.width, scratch);
  const Matrix output_grad = borrow(of_head(grad_outputs.output), rows, plan.value_width, scratch);
  const Matrix transposed_rows =
      new_matrix(plan.width > plan.value_width ? plan.width : plan.value_width, rows.count, scratch);
  read_transposed(query, all, plan.width, transposed_rows);
  const Matrix weights = task.softmax_strip(head, rows, transposed_rows, scratch);

  const Matrix score_grad = new_matrix(visible.count, rows.count, scratch);
  const Matrix direct =
      grad_outputs.weights.present() ? read_strip(of_head(grad_outputs.weights), rows, visible, scratch) : Matrix{};
  read_transposed(output_grad, all, plan.value_width, transposed_rows);
  gemm({visible.count, rows.count, plan.value_width}, task.value, transposed_rows, score_grad, direct);
  if (plan.call.seed.present()) task.apply_dropout(head, rows, score_grad, score_grad);
  softmax_down_backward(weights, score_grad, visible.count, rows.count);
  write_strip(of_head(grads.attn_mask), rows, visible, plan.key_length, score_grad);
  multiply(score_grad, float(plan.call.scale), visible.count, rows.count);

  if (sums.value.data) {
    if (plan.call.seed.present()) task.apply_dropout(head, rows, weights, weights);
    gemm({visible.count, plan.value_width, rows.count}, weights, output_grad, sums.value, sums.value);
  }
  if (sums.key.data) gemm({visible.count, plan.width, rows.count}, score_grad, query, sums.key, sums.key);
  gemm_into(of_head(grads.query), rows, plan.width, visible.count, transposed(score_grad), task.key);
}

}  // namespace

template <>
void backward(const MaskedAttention& call, const Tensors&, const Tensors& grad_list, const MaskedAttention& grads) {
  const AttentionOutputs grad_outputs(grad_list);
  Scratch shared;
  const AttentionPlan plan(call, shared);
  // Tasks that split a key head leave their sums here, to be added in order afterwards.
  KeyGrads* partial = plan.splits > 1 ? shared.take<KeyGrads>(plan.task_count()) : nullptr;
  for (int64_t i = 0; partial && i < plan.task_count(); ++i) partial[i] = zero_key_grads({plan, i}, grads, shared);

  parallel(plan.task_count(), plan.workers, [&](int64_t index, Scratch& scratch) {
    AttentionTask task(plan, index);
    Lookahead ahead;
    task.expect(ahead, {&grads.query}, {&grads.key, &grads.value});
    if (index + 1 < plan.task_count())
      AttentionTask(plan, index + 1).expect(ahead, {&call.query, &grad_outputs.output}, {&call.key, &call.value});
    task.load_keys(scratch);
    const KeyGrads sums = partial ? partial[index] : zero_key_grads(task, grads, scratch);
    task.for_each_strip(
        [&](int64_t head, Positions rows) { strip_backward(task, head, rows, grad_outputs, grads, sums); });
    ahead.finish();
    task.zero_padded_queries(grads.query, plan.width);
    task.zero_padded_queries(grads.attn_mask, plan.key_length);
    if (!partial) write_key_grads(task, grads, sums);
  });
  if (!partial) return;
  parallel(plan.batch * plan.key_heads, plan.workers, [&](int64_t index, Scratch&) {
    const AttentionTask task(plan, index * plan.splits);
    const KeyGrads* sums = partial + index * plan.splits;
    for (int64_t i = 1; i < plan.splits; ++i) {
      if (sums->key.data) add(sums->key, sums[i].key, task.keys.count, plan.width);
      if (sums->value.data) add(sums->value, sums[i].value, task.keys.count, plan.value_width);
    }
    write_key_grads(task, grads, *sums);
  });
}

}  // namespace fastmc::FASTMC_ISA
