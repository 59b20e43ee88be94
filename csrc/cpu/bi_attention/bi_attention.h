// BiDAF's bi-directional attention between a context C [T,D] and a query Q [J,D]. S [T,J] holds the trilinear scores.
//
//   weights = softmax of S over the query,   c2q = weights Q,   summary = pool_weights C
//
//   Mode         pool_weights                                            q2c
//   max          [1,T]: softmax over the context of each row's maximum   the summary, for every context position
//   coattention  [J,T]: softmax of S^T over the context                  weights summary
//
// backward.cpp has the backward formulas.
//
// A task takes one sample. It holds the scores transposed, as softmax.h describes, and they never leave the cache. So
// the context is read from memory once, the output is written once, and backward can afford to recompute everything. In
// the code, `rows` are context positions and `columns` are kept query positions, as in S.
//
// A sample with too many scores for the cache is taken one chunk of the context at a time. A first sweep finds the
// summary, and a second recomputes each chunk's scores for its outputs. If there are fewer such samples than threads,
// the threads share each sample's chunks instead of taking whole samples.
#pragma once

#include "common/calls.h"
#include "cpu/bi_attention/centred_scores.h"
#include "cpu/bi_attention/trilinear.h"
#include "cpu/matmul/multiplier.h"
#include "cpu/runtime/threads.h"
#include "cpu/vector/prefetcher.h"
#include "cpu/vector/softmax.h"

namespace fastmc::FASTMC_ISA {

// The sizes and padding of a call, and its division among threads.
struct BiAttentionProblem {
  BiAttentionProblem(const BiAttention& call, Scratch& scratch);

  // Returns the context positions whose outputs are computed, the kept ones first.
  Positions rows(int64_t sample) const { return call.zero_padding ? contexts[sample].kept() : contexts[sample].all; }

  const BiAttention& call;
  int64_t batch, context_length, query_length, width;
  const SampleLayout *contexts, *queries;
  TrilinearWeight weight;
  Multiplier multiplier;
  int workers, parts;  // threads that take whole samples, and threads that share one; at least one of these is 1
};

// A range of one sample's context rows, with their attention weights.
struct BiAttentionChunk {
  Positions rows;
  int64_t kept;                   // how many of the rows are kept; these come first
  Matrix context, score_context;  // the chunk's rows of the sample's matrices
  Matrix weights;                 // [columns, rows]
  Matrix pool_weights;            // [summary_rows, rows], zero in the padding
  Ints* argmax;                   // for each row, the column of its first largest score
};

// One sample's operands and its summary, which the constructor computes. Both forward and backward start from this.
class BiAttentionSample {
 public:
  static constexpr int64_t kBlockRows = 32;

  BiAttentionSample(const BiAttentionProblem& problem, int64_t index, Scratch& scratch);

  bool is_one_chunk() const { return chunk_rows >= rows.count; }

  // Calls visit(chunk, part) for every chunk. Each of the `parts` takes its own chunks in order, on one thread.
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    if (is_one_chunk()) return visit(only_chunk_, 0);
    parallel(parts, parts, [&](int64_t part, Scratch&) {
      for (int64_t first = part * chunk_rows; first < rows.count; first += parts * chunk_rows) {
        Scratch scratch;
        visit(weighted_chunk(first, scratch), part);
      }
    });
  }

  // Computes c2q and q2c for `count` of a chunk's rows, starting at `first`. In "max" mode it computes no q2c, but
  // points that matrix at the summary, with a stride of 0.
  void attend(const BiAttentionChunk& chunk, int64_t first, int64_t count, Matrix c2q, Matrix& q2c) const;

  // Zeros the rows of a [B,T,width] tensor that are not computed.
  void zero_skipped(const View& tensor, int64_t width) const;

  const BiAttentionProblem& problem;
  const int64_t index, width;
  const bool coattention;
  const SampleLayout context_layout, query_layout;
  const Positions rows;
  const int64_t columns, summary_rows, chunk_rows;  // the summary has `summary_rows` rows: 1, or one for each column
  const int parts;
  const Matrix context, score_context;  // [rows, width], never read past the width
  const Matrix query;                   // [columns, width]
  const FoldedQuery score_query;
  const Matrix summary;  // [summary_rows, width]
  const CentredScores centred;

 private:
  BiAttentionChunk scored_chunk(int64_t first, bool needs_weights, Scratch& scratch) const;
  BiAttentionChunk weighted_chunk(int64_t first, Scratch& scratch) const;
  void summarise(int64_t first, int64_t count, Matrix pool_scores) const;
  void summarise_max_scores() const;
  void summarise_each_column() const;

  float *const pool_max_, *const pool_sum_;  // the softmax statistics of each row of the pool weights
  BiAttentionChunk only_chunk_;              // set if the sample is a single chunk
};

}  // namespace fastmc::FASTMC_ISA
