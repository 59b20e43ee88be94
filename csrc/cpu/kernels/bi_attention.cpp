#include "cpu/kernels/bi_attention.h"

#include <algorithm>

namespace fastmc::FASTMC_ISA {
namespace {

// A sample may hold kMostScores at once. One with more takes chunks of about kChunkScores, which fit the cache.
constexpr int64_t kMostScores = 1 << 19, kChunkScores = 1 << 16;

int64_t rows_in_a_chunk(int64_t rows, int64_t columns) {
  if (double(rows) * columns <= kMostScores) return rows;
  return smaller(rows, ceil_div(kChunkScores / columns + 1, kStripWidth) * kStripWidth);
}

}  // namespace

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
      chunk_rows(rows_in_a_chunk(rows.count, columns)),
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
      summary(new_matrix(summaries, width, scratch)),
      centred(score_query, score_context, context_order.count, scratch) {
  chunk.weights = new_matrix(columns, chunk_rows, scratch);
  chunk.pool_weights = new_matrix(summaries, chunk_rows, scratch);
  chunk.best = scratch.take<Ints>(ceil_div(chunk_rows, kLanes));
  if (!is_one_chunk()) {
    pool_in_chunks(scratch);
    return;
  }
  score_chunk(0, true);
  for (int64_t k = 0; k < summaries; ++k) softmax_along(chunk.pool_weights[k], chunk.kept, rows.count);
  gemm_exact({summaries, width, chunk.kept}, chunk.pool_weights, context, summary);
}

// Leaves the scores of the pool weights in their place, and takes the softmax over the query if that is needed.
void BiAttentionSample::score_chunk(int64_t first, bool needs_weights) {
  chunk.rows = rows.slice(first, chunk_rows);
  chunk.kept = std::clamp<int64_t>(context_order.count - first, 0, chunk.rows.count);
  chunk.context = context.from_row(first);
  chunk.score_context = score_context.from_row(first);
  gemm_by_rows({columns, chunk.rows.count, width}, centred.folded, chunk.score_context, chunk.weights);

  for (int64_t lane = 0; lane < chunk.rows.count; lane += kLanes) {
    const Matrix scores = chunk.weights.from_column(lane), pool_scores = chunk.pool_weights.from_column(lane);
    const Vec row_terms = centred.row_terms(chunk.score_context.from_row(lane), chunk.kept - lane);
    const float* const column_terms = centred.term;
    const int64_t count = columns;
    Vec largest = splat(-kInfinity);
    Ints where{};
    for (int64_t j = 0; j < count; ++j) {
      const Vec score = load(scores[j]) + column_terms[j];
      store(scores[j], score);
      if (coattention) store(pool_scores[j], score + row_terms);
      where = score > largest ? Ints{} + int32_t(j) : where;
      largest = score == score ? max(score, largest) : score;  // NaN wins and stays
    }
    if (!coattention) store(pool_scores[0], largest + row_terms);
    chunk.best[lane / kLanes] = where;
    if (needs_weights)
      multiply_down(scores, count, softmax_scale(exponentiate_down(scores, count, softmax_shift(largest))));
  }
}

void BiAttentionSample::pool_in_chunks(Scratch& scratch) {
  pool_max_ = scratch.take<float>(summaries);
  pool_sum_ = scratch.take<float>(summaries);
  std::fill_n(pool_max_, summaries, -kInfinity);
  std::fill_n(pool_sum_, summaries, 0);
  read(Plane(), first_rows(summaries), width, summary);
  Scratch temporary;
  const Matrix share = new_matrix(summaries, width, temporary);
  for (int64_t first = 0; first < context_order.count; first += chunk_rows) {
    score_chunk(first, false);
    for (int64_t k = 0; k < summaries; ++k) {
      const float largest = std::max(pool_max_[k], max_along(chunk.pool_weights[k], chunk.kept));
      const Vec shift = softmax_shift(splat(largest));
      const float shrink = exp(pool_max_[k] - shift)[0];
      if (shrink != 1) multiply(summary.from_row(k), shrink, 1, width);
      pool_max_[k] = largest;
      pool_sum_[k] = pool_sum_[k] * shrink + exponentiate_along(chunk.pool_weights[k], chunk.kept, shift);
    }
    gemm_exact({summaries, width, chunk.kept}, chunk.pool_weights, chunk.context, share);
    add(summary, share, summaries, width);
  }
  for (int64_t k = 0; k < summaries; ++k)
    multiply(summary.from_row(k), softmax_scale(splat(pool_sum_[k]))[0], 1, width);
}

void BiAttentionSample::load_chunk(int64_t first) {
  score_chunk(first, true);
  for (int64_t k = 0; k < summaries; ++k) {
    exponentiate_along(chunk.pool_weights[k], chunk.kept, softmax_shift(splat(pool_max_[k])));
    normalise_along(chunk.pool_weights[k], chunk.kept, chunk.rows.count, pool_sum_[k]);
  }
}

void BiAttentionSample::attend(int64_t first, int64_t count, Matrix c2q, Matrix& q2c) const {
  const Left block = transposed(chunk.weights.from_column(first));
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
