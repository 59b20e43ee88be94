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
      workers(workers_for(2. * batch * context_length * (query_length + 16) * width)),
      parts(1) {
  if (batch<workers&& double(context_length) * query_length> kMostScores) std::swap(workers, parts);
}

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
      parts(is_one_chunk() ? 1 : int(smaller(plan.parts, ceil_div(rows.count, chunk_rows)))),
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
      centred(score_query, score_context, context_order.count, scratch),
      pool_max_(scratch.take<float>(summaries)),
      pool_sum_(scratch.take<float>(summaries)) {
  if (is_one_chunk()) {
    whole_ = scored_chunk(0, true, scratch);
    summarise(0, summaries, whole_.pool_weights);
  } else if (coattention) {
    summarise_each_column();
  } else {
    summarise_best_scores();
  }
}

// The chunk from row `first`, with the scores of the pool weights in their place.
BiAttentionChunk BiAttentionSample::scored_chunk(int64_t first, bool needs_weights, Scratch& scratch) const {
  BiAttentionChunk chunk;
  chunk.rows = rows.slice(first, chunk_rows);
  chunk.kept = std::clamp<int64_t>(context_order.count - first, 0, chunk.rows.count);
  chunk.context = context.from_row(first);
  chunk.score_context = score_context.from_row(first);
  chunk.weights = new_matrix(columns, chunk.rows.count, scratch);
  chunk.pool_weights = new_matrix(summaries, chunk.rows.count, scratch);
  chunk.best = scratch.take<Ints>(ceil_div(chunk.rows.count, kLanes));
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
  return chunk;
}

// The same with its pool weights, once the summary is known.
BiAttentionChunk BiAttentionSample::weighted_chunk(int64_t first, Scratch& scratch) const {
  const BiAttentionChunk chunk = scored_chunk(first, true, scratch);
  for (int64_t k = 0; k < summaries; ++k) {
    exponentiate_along(chunk.pool_weights[k], chunk.kept, softmax_shift(splat(pool_max_[k])));
    normalise_along(chunk.pool_weights[k], chunk.kept, chunk.rows.count, pool_sum_[k]);
  }
  return chunk;
}

// Gives `count` summaries from the `first`, and turns their scores over the whole context into their pool weights.
void BiAttentionSample::summarise(int64_t first, int64_t count, Matrix pool_scores) const {
  const int64_t kept = context_order.count;
  for (int64_t k = first; k < first + count; ++k) {
    float* scores = pool_scores[k - first];
    pool_max_[k] = max_along(scores, kept);
    pool_sum_[k] = exponentiate_along(scores, kept, softmax_shift(splat(pool_max_[k])));
    normalise_along(scores, kept, rows.count, pool_sum_[k]);
  }
  gemm_exact({count, width, kept}, pool_scores, context, summary.from_row(first));
}

void BiAttentionSample::summarise_best_scores() const {
  Scratch shared;
  const Matrix best_scores = new_matrix(1, rows.count, shared);
  parallel(ceil_div(context_order.count, chunk_rows), parts, [&](int64_t index, Scratch& scratch) {
    const BiAttentionChunk chunk = scored_chunk(index * chunk_rows, false, scratch);
    read(chunk.pool_weights, 0, chunk.kept, best_scores.data + index * chunk_rows);
  });
  summarise(0, 1, best_scores);
}

// A few of the query's positions at a time, each against the whole context.
void BiAttentionSample::summarise_each_column() const {
  const int64_t kept = context_order.count;
  Scratch shared;
  float* row_terms = new_matrix(1, kept, shared).data;
  for (int64_t t = 0; t < kept; t += kLanes)
    store(row_terms + t, centred.row_terms(score_context.from_row(t), kept - t));
  parallel(ceil_div(columns, kBlockRows), parts, [&](int64_t index, Scratch& scratch) {
    const Positions own = first_rows(columns).slice(index * kBlockRows, kBlockRows);
    const Matrix scores = new_matrix(own.count, rows.count, scratch);
    gemm_by_rows({own.count, kept, width}, centred.folded.from_row(own.first), score_context, scores);
    for (int64_t j = 0; j < own.count; ++j) {
      const float term = centred.term[own[j]];
      for (int64_t t = 0; t < kept; t += kLanes) store(scores[j] + t, load(scores[j] + t) + term + load(row_terms + t));
    }
    summarise(own.first, own.count, scores);
  });
}

void BiAttentionSample::attend(const BiAttentionChunk& chunk, int64_t first, int64_t count, Matrix c2q,
                               Matrix& q2c) const {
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
