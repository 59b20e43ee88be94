#include "cpu/kernels/bi_attention.h"

namespace fastmc::FASTMC_ISA {

BiAttentionPlan::BiAttentionPlan(const BiAttention& call, Scratch& scratch)
    : call(call),
      batch(call.context.size[0]),
      context_length(call.context.size[1]),
      query_length(call.query.size[1]),
      width(call.context.size[2]),
      contexts(read_padding(call.context_mask, batch, context_length, "bi_attention: context_mask", scratch)),
      queries(read_padding(call.query_mask, batch, query_length, "bi_attention: query_mask", scratch)),
      weight(call.weight, scratch),
      workers(workers_for(2. * batch * context_length * (query_length + 16) * width)) {}

BiAttentionSample::BiAttentionSample(const BiAttentionPlan& plan, int64_t index, Scratch& scratch)
    : plan(plan),
      index(index),
      width(plan.width),
      coattention(plan.call.mode == BiAttentionMode::kCoattention),
      context_order(plan.contexts[index]),
      query_order(plan.queries[index]),
      rows(plan.rows(index)),
      columns(query_order.count),
      summaries(coattention ? columns : 1),
      context(borrow_exact({plan.call.context, index}, rows, width, scratch)),
      score_context(plan.call.score_context.present()
                        ? borrow_exact({plan.call.score_context, index}, rows, width, scratch)
                        : context),
      query(gather({plan.call.query, index}, query_order.kept(), width, scratch)),
      score_query(plan.weight,
                  plan.call.score_query.present()
                      ? gather({plan.call.score_query, index}, query_order.kept(), width, scratch)
                      : query,
                  columns, scratch),
      weights(new_matrix(columns, rows.count, scratch)),
      pool_weights(new_matrix(summaries, rows.count, scratch)),
      summary(new_matrix(summaries, width, scratch)),
      best(scratch.take<Ints>(ceil_div(rows.count, kLanes))) {
  gemm_by_rows({columns, rows.count, width}, score_query.folded, score_context, weights);
  for (int64_t lane = 0; lane < rows.count; lane += kLanes) take_softmaxes(lane);
  for (int64_t k = 0; k < summaries; ++k) softmax_along(pool_weights[k], context_order.count, rows.count);
  gemm_exact({summaries, width, context_order.count}, pool_weights, context, summary);
}

// Takes the softmax over the query for one vector of rows, and leaves the pool weights' scores in place.
void BiAttentionSample::take_softmaxes(int64_t lane) {
  Vec largest = splat(-kInfinity);
  Ints where{};
  softmax_down(weights.from_column(lane), columns, [&](int64_t j, Vec product) {
    const Vec score = product + score_query.term[j];
    if (coattention) store(pool_weights[j] + lane, score);
    where = score > largest ? Ints{} + int32_t(j) : where;
    largest = score == score ? max(score, largest) : score;  // NaN wins and stays
    return score;
  });
  if (!coattention) store(pool_weights[0] + lane, largest);
  best[lane / kLanes] = where;
}

void BiAttentionSample::attend(int64_t first, int64_t count, Matrix c2q, Matrix& q2c) const {
  const Left block = transposed(weights.from_column(first));
  gemm({count, width, columns}, block, query, c2q);
  if (coattention) {
    gemm({count, width, columns}, block, summary, q2c);
  } else {
    q2c = {summary.data, 0};
  }
}

void BiAttentionSample::zero_skipped(const View& tensor, int64_t width) const {
  if (plan.call.zero_padding) write_zeros({tensor, index}, context_order.padded(), width);
}

}  // namespace fastmc::FASTMC_ISA
