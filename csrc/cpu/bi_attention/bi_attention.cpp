#include "cpu/bi_attention/bi_attention.h"

#include <algorithm>

#include "cpu/runtime/matrix_unit.h"

namespace fastmc::FASTMC_ISA {
namespace {

// A sample with at most kMaxUnchunkedScores scores is a single chunk. A larger one is cut into chunks of about
// kChunkScores, which fit the cache.
constexpr int64_t kMaxUnchunkedScores = 1 << 19, kChunkScores = 1 << 16;

int64_t rows_in_a_chunk(int64_t rows, int64_t columns) {
  if (double(rows) * columns <= kMaxUnchunkedScores) return rows;
  return smaller(rows, ceil_div(kChunkScores / columns + 1, kTileQueries) * kTileQueries);
}

}  // namespace

BiAttentionProblem::BiAttentionProblem(const BiAttention& call, Scratch& scratch)
    : call(call),
      batch(call.context.size[0]),
      context_length(call.context.size[1]),
      query_length(call.query.size[1]),
      width(call.context.size[2]),
      contexts(read_padding(call.context_mask, batch, context_length, "bi_attention: context_mask", scratch)),
      queries(read_padding(call.query_mask, batch, query_length, "bi_attention: query_mask", scratch)),
      weight(call.weight, scratch),
      multiplier(terms_for_bi_attention(call.precision, query_length, width)),
      workers(workers_for(2. * batch * context_length * (query_length + 16) * width)),
      parts(1) {
  // With fewer large samples than threads, the threads share each sample.
  if ((batch < workers) && (double(context_length) * query_length > kMaxUnchunkedScores)) std::swap(workers, parts);
}

BiAttentionSample::BiAttentionSample(const BiAttentionProblem& problem, int64_t index, Scratch& scratch)
    : problem(problem),
      index(index),
      width(problem.width),
      coattention(problem.call.mode == BiAttentionMode::kCoattention),
      context_layout(problem.contexts[index]),
      query_layout(problem.queries[index]),
      rows(problem.rows(index)),
      columns(query_layout.count),
      summary_rows(coattention ? columns : 1),
      chunk_rows(rows_in_a_chunk(rows.count, columns)),
      parts(is_one_chunk() ? 1 : int(smaller(problem.parts, ceil_div(rows.count, chunk_rows)))),
      context(view_or_copy_exact({problem.call.context, index}, rows, width, scratch)),
      score_context(problem.call.score_context.present()
                        ? view_or_copy_exact({problem.call.score_context, index}, rows, width, scratch)
                        : context),
      query(gather({problem.call.query, index}, query_layout.kept(), width, scratch)),
      score_query(problem.weight,
                  problem.call.score_query.present()
                      ? gather({problem.call.score_query, index}, query_layout.kept(), width, scratch)
                      : query,
                  columns, scratch),
      summary(new_matrix(summary_rows, width, scratch)),
      centred(score_query, score_context, context_layout.count, scratch),
      pool_max_(scratch.allocate<float>(summary_rows)),
      pool_sum_(scratch.allocate<float>(summary_rows)) {
  if (is_one_chunk()) {
    only_chunk_ = scored_chunk(0, true, scratch);
    summarise(0, summary_rows, only_chunk_.pool_weights);
  } else if (coattention) {
    summarise_each_column();
  } else {
    summarise_max_scores();
  }
}

// Scores the chunk that starts at row `first`. Its `pool_weights` are left as scores, before their softmax, and so are
// its `weights` unless `needs_weights` is set.
BiAttentionChunk BiAttentionSample::scored_chunk(int64_t first, bool needs_weights, Scratch& scratch) const {
  BiAttentionChunk chunk;
  chunk.rows = rows.slice(first, chunk_rows);
  chunk.kept = std::clamp<int64_t>(context_layout.count - first, 0, chunk.rows.count);
  chunk.context = context.from_row(first);
  chunk.score_context = score_context.from_row(first);
  chunk.weights = new_matrix(columns, chunk.rows.count, scratch);
  chunk.pool_weights = new_matrix(summary_rows, chunk.rows.count, scratch);
  chunk.argmax = scratch.allocate<Ints>(ceil_div(chunk.rows.count, kLanes));
  problem.multiplier.gemm_transposed_right({columns, chunk.rows.count, width}, centred.folded, chunk.score_context,
                                           chunk.weights);

  for (int64_t lane = 0; lane < chunk.rows.count; lane += kLanes) {
    const Matrix scores = chunk.weights.from_column(lane), pool_scores = chunk.pool_weights.from_column(lane);
    const Vec row_terms = centred.row_terms(chunk.score_context.from_row(lane), chunk.kept - lane);
    const float* const column_terms = centred.query_term;
    const int64_t count = columns;
    Vec row_max = splat(-kInfinity);
    Ints argmax{};
    for (int64_t j = 0; j < count; ++j) {
      const Vec score = load(scores[j]) + column_terms[j];
      store(scores[j], score);
      if (coattention) store(pool_scores[j], score + row_terms);
      argmax = score > row_max ? Ints{} + int32_t(j) : argmax;
      row_max = score == score ? max(score, row_max) : score;  // a NaN becomes the maximum, and stays so
    }
    if (!coattention) store(pool_scores[0], row_max + row_terms);
    chunk.argmax[lane / kLanes] = argmax;
    if (needs_weights) {
      multiply_columns(scores, count, softmax_scale(exponentiate_columns(scores, count, softmax_shift(row_max))));
    }
  }
  return chunk;
}

// Computes a chunk with both its softmaxes. The summary must be known, since that gives the pool softmax's statistics.
BiAttentionChunk BiAttentionSample::weighted_chunk(int64_t first, Scratch& scratch) const {
  const BiAttentionChunk chunk = scored_chunk(first, true, scratch);
  for (int64_t k = 0; k < summary_rows; ++k) {
    exponentiate_row(chunk.pool_weights[k], chunk.kept, softmax_shift(splat(pool_max_[k])));
    normalise_row(chunk.pool_weights[k], chunk.kept, chunk.rows.count, pool_sum_[k]);
  }
  return chunk;
}

// Computes `count` rows of the summary, starting at `first`. It turns `pool_scores`, which span the whole context, into
// pool weights in place, and stores their softmax statistics.
void BiAttentionSample::summarise(int64_t first, int64_t count, Matrix pool_scores) const {
  const int64_t kept = context_layout.count;
  for (int64_t k = first; k < first + count; ++k) {
    float* scores = pool_scores[k - first];
    pool_max_[k] = max_row(scores, kept);
    pool_sum_[k] = exponentiate_row(scores, kept, softmax_shift(splat(pool_max_[k])));
    normalise_row(scores, kept, rows.count, pool_sum_[k]);
  }
  gemm_exact_width({count, width, kept}, pool_scores, context, summary.from_row(first));
}

// The first sweep in "max" mode: it collects each context row's largest score, one chunk at a time.
void BiAttentionSample::summarise_max_scores() const {
  Scratch shared_scratch;
  const Matrix max_scores = new_matrix(1, rows.count, shared_scratch);
  parallel(ceil_div(context_layout.count, chunk_rows), parts, [&](int64_t index, Scratch& scratch) {
    const BiAttentionChunk chunk = scored_chunk(index * chunk_rows, false, scratch);
    read(chunk.pool_weights, 0, chunk.kept, max_scores.data + index * chunk_rows);
  });
  summarise(0, 1, max_scores);
}

// The first sweep in "coattention" mode: it scores a few query positions at a time against the whole context.
void BiAttentionSample::summarise_each_column() const {
  const int64_t kept = context_layout.count;
  Scratch shared_scratch;
  float* row_terms = new_matrix(1, kept, shared_scratch).data;
  for (int64_t t = 0; t < kept; t += kLanes) {
    store(row_terms + t, centred.row_terms(score_context.from_row(t), kept - t));
  }
  parallel(ceil_div(columns, kBlockRows), parts, [&](int64_t index, Scratch& scratch) {
    const Positions block = first_rows(columns).slice(index * kBlockRows, kBlockRows);
    const Matrix scores = new_matrix(block.count, rows.count, scratch);
    problem.multiplier.gemm_transposed_right({block.count, kept, width}, centred.folded.from_row(block.first),
                                             score_context, scores);
    for (int64_t j = 0; j < block.count; ++j) {
      const float column_term = centred.query_term[block[j]];
      for (int64_t t = 0; t < kept; t += kLanes) {
        store(scores[j] + t, load(scores[j] + t) + column_term + load(row_terms + t));
      }
    }
    summarise(block.first, block.count, scores);
  });
}

void BiAttentionSample::attend(const BiAttentionChunk& chunk, int64_t first, int64_t count, Matrix c2q,
                               Matrix& q2c) const {
  const LeftOperand block = transposed(chunk.weights.from_column(first));
  problem.multiplier.gemm({count, width, columns}, block, query, c2q);
  if (coattention) {
    problem.multiplier.gemm({count, width, columns}, block, summary, q2c);
  } else {
    q2c = {summary.data, 0};
  }
}

void BiAttentionSample::zero_skipped(const View& tensor, int64_t width) const {
  if (problem.call.zero_padding) write_zeros({tensor, index}, context_layout.padded(), width);
}

}  // namespace fastmc::FASTMC_ISA
