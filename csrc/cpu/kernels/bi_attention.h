// weights = softmax over the query,  c2q = weights Q
// pool_weights = softmax over the context,  summary = pool_weights C,  q2c = summary, or weights summary
//
// In "max" mode the pool weights are one row, from each context position's best score. In "coattention" there
// is a row for each query position.
//
// A task takes one sample. Its scores are a strip with a row for each kept query position and a lane
// for each context position, and never leave the cache. So the context is read from memory once, the
// output is written once, and backward needs nothing saved.
#pragma once

#include "common/calls.h"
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
  int workers;
};

// One sample, up to its summary.
class BiAttentionSample {
 public:
  static constexpr int64_t kBlockRows = 32;

  BiAttentionSample(const BiAttentionPlan& plan, int64_t index, Scratch& scratch);

  // c2q and q2c for `count` rows from `first`. In "max" mode q2c becomes the summary, repeated.
  void attend(int64_t first, int64_t count, Matrix c2q, Matrix& q2c) const;

  // Zeros the rows of a [B,T,width] tensor that are not computed.
  void zero_skipped(const View& tensor, int64_t width) const;

  const BiAttentionPlan& plan;
  const int64_t index, width;
  const bool coattention;
  const Order context_order, query_order;
  const Positions rows;
  const int64_t columns, summaries;
  const Matrix context, score_context;  // [rows, width], never read past the width
  const Matrix query;                   // [columns, width]
  const FoldedQuery score_query;
  const Matrix weights;       // [columns, rows]
  const Matrix pool_weights;  // [summaries, rows], zero in the padding
  const Matrix summary;       // [summaries, width]
  Ints* const best;           // for each row, the column of its first largest score

 private:
  void take_softmaxes(int64_t lane);
};

}  // namespace fastmc::FASTMC_ISA
