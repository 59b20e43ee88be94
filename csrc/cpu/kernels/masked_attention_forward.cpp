#include "cpu/kernels/entries.h"
#include "cpu/kernels/masked_attention.h"

namespace fastmc::FASTMC_ISA {
namespace {

// Up to this many queries would leave most of a strip's lanes idle, so the keys take the lanes instead.
constexpr int64_t kFewQueries = kLanes / 4;

void attend_strip(const AttentionTask& task, int64_t head, Positions rows, Plane output, Plane weights_out) {
  const AttentionPlan& plan = task.plan;
  const Positions visible = task.visible_keys(rows);
  Scratch scratch;
  const Matrix turned = new_matrix(plan.width, rows.count, scratch);
  read_transposed(Plane(plan.call.query, task.sample, head), rows, plan.width, turned);
  const Matrix weights = task.softmax_strip(head, rows, turned, scratch);
  if (plan.call.seed.present()) task.apply_dropout(head, rows, weights, weights);
  write_strip(weights_out, rows, visible, plan.key_length, weights);
  gemm_into(output, rows, plan.value_width, visible.count, transposed(weights), task.value);
}

// scores[k] = scale * query . key[k]
void score_keys(const float* query, Matrix key, int64_t count, int64_t width, float scale, float* scores) {
  for (int64_t first = 0; first < count; first += kLanes) {
    Vec products[kLanes] = {};
    for (int64_t k = first; k < smaller(first + kLanes, count); ++k) {
      Vec sum{};
      for (int64_t i = 0; i < width; i += kLanes) sum += load(query + i) * load(key[k] + i);
      products[k - first] = sum;
    }
    store(scores + first, row_sums(products) * scale);
  }
}

void attend_few(const AttentionTask& task, int64_t head, Positions rows, Plane output) {
  const AttentionPlan& plan = task.plan;
  const MaskedAttention& call = plan.call;
  const Positions visible = task.visible_keys(rows);
  Scratch scratch;
  const Matrix query = borrow(Plane(call.query, task.sample, head), rows, plan.width, scratch);
  const Matrix weights = new_matrix(rows.count, visible.count, scratch);
  for (int64_t i = 0; i < rows.count; ++i) {
    const int64_t count = task.visible_count(rows[i]);
    score_keys(query[i], task.key, count, plan.width, float(call.scale), weights[i]);
    if (call.attn_mask.present()) {
      float* mask = gather(Plane(call.attn_mask, task.sample, head), rows.slice(i, 1), task.keys.end(), scratch).data;
      for (int64_t k = 0; visible.index && k < count; ++k) mask[k] = mask[visible[k]];
      apply_mask(weights[i], 1, mask, call.attn_mask.dtype, count);
    }
    softmax_along(weights[i], count, visible.count);
  }
  gemm_into(output, rows, plan.value_width, visible.count, weights, task.value);
}

}  // namespace

template <>
void forward(const MaskedAttention& call, const Tensors& outputs, const Tensors&) {
  Scratch shared;
  const AttentionPlan plan(call, shared);
  const View &output = outputs.at[0], &weights = outputs.at[1];
  parallel(plan.task_count(), plan.workers, [&](int64_t index, Scratch& scratch) {
    AttentionTask task(plan, index);
    const bool few = task.queries.count <= kFewQueries && !call.need_weights && !call.seed.present();
    task.load_keys(few, scratch);
    task.for_each_strip([&](int64_t head, Positions rows) {
      const Plane target(output, task.sample, head);
      few ? attend_few(task, head, rows, target) : attend_strip(task, head, rows, target, {weights, task.sample, head});
    });
    task.zero_padded_queries(output, plan.value_width);
    task.zero_padded_queries(weights, plan.key_length);
  });
}

}  // namespace fastmc::FASTMC_ISA
