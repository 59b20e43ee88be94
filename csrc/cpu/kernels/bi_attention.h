// weights = softmax over the query,  c2q = weights Q
// pool_weights = softmax over the context,  summary = pool_weights C,  q2c = summary, or weights summary
//
// In "max" mode the pool weights are one row, from each context position's best score. In "coattention" there
// is a row for each query position.
//
// A task takes one sample. Its scores are a strip with a row for each kept query position and a lane for each context
// position, and never leave the cache. So the context is read from memory once, the output is written once, and
// backward needs nothing saved.
//
// A sample with too many scores for that is taken a chunk of the context at a time. A first round finds the summary,
// and each chunk's scores are computed again when its turn comes. If there are fewer such samples than threads, the
// threads share each sample's chunks instead.
#pragma once

#include "common/calls.h"
#include "cpu/kernels/centred_scores.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/strip.h"
#include "cpu/kernels/trilinear.h"
#include "cpu/threads.h"

namespace fastmc::FASTMC_ISA {

struct BiAttentionPlan {
  BiAttentionPlan(const BiAttention& call, Scratch& scratch);

  // The context positions to compute, the kept ones first.
  Positions rows(int64_t sample) const { return call.zero_padding ? contexts[sample].kept() : contexts[sample].all; }

  const BiAttention& call;
  int64_t batch, context_length, query_length, width;
  const Order *contexts, *queries;
  TrilinearWeight weight;
  int workers, parts;  // threads that take samples, and that share one sample. One of the two is 1.
};

// Some of a sample's context rows, with their weights.
struct BiAttentionChunk {
  Positions rows;
  int64_t kept;                   // how many of them come before the padding
  Matrix context, score_context;  // its own rows of the sample's
  Matrix weights;                 // [columns, rows]
  Matrix pool_weights;            // [summaries, rows], zero in the padding
  Ints* best;                     // for each row, the column of its first largest score
};

// One sample, up to its summary.
class BiAttentionSample {
 public:
  static constexpr int64_t kBlockRows = 32;

  BiAttentionSample(const BiAttentionPlan& plan, int64_t index, Scratch& scratch);

  bool is_one_chunk() const { return chunk_rows >= rows.count; }

  // Calls visit(chunk, part) for every chunk. Each of the `parts` takes its own chunks in order, on one thread.
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    if (is_one_chunk()) return visit(whole_, 0);
    parallel(parts, parts, [&](int64_t part, Scratch&) {
      for (int64_t first = part * chunk_rows; first < rows.count; first += parts * chunk_rows) {
        Scratch scratch;
        visit(weighted_chunk(first, scratch), part);
      }
    });
  }

  // c2q and q2c for `count` of a chunk's rows from its `first`. In "max" mode q2c becomes the summary, repeated.
  void attend(const BiAttentionChunk& chunk, int64_t first, int64_t count, Matrix c2q, Matrix& q2c) const;

  // Zeros the rows of a [B,T,width] tensor that are not computed.
  void zero_skipped(const View& tensor, int64_t width) const;

  const BiAttentionPlan& plan;
  const int64_t index, width;
  const bool coattention;
  const Order context_order, query_order;
  const Positions rows;
  const int64_t columns, summaries, chunk_rows;
  const int parts;
  const Matrix context, score_context;  // [rows, width], never read past the width
  const Matrix query;                   // [columns, width]
  const FoldedQuery score_query;
  const Matrix summary;  // [summaries, width]
  const CentredScores centred;

 private:
  BiAttentionChunk scored_chunk(int64_t first, bool needs_weights, Scratch& scratch) const;
  BiAttentionChunk weighted_chunk(int64_t first, Scratch& scratch) const;
  void summarise(int64_t first, int64_t count, Matrix pool_scores) const;
  void summarise_best_scores() const;
  void summarise_each_column() const;

  float *const pool_max_, *const pool_sum_;  // of each summary's softmax
  BiAttentionChunk whole_;                   // if there is only one
};

}  // namespace fastmc::FASTMC_ISA
