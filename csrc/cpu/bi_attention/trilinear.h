// BiDAF's trilinear score of a context row c and a query row q, rearranged so that all the scores are one product:
//
//   score(c, q) = c . w_context + q . w_query + (c * q) . w_product
//               = c . folded + query_term,   where folded = q * w_product + w_context and query_term = q . w_query
//
// Backward, from the gradients of `folded` and `query_term`, with sums over the query's rows:
//
//   dq = d folded * w_product + d query_term * w_query
//   dw_context = sum(d folded),   dw_query = sum(d query_term * q),   dw_product = sum(d folded * q)
//   d bias = sum(d query_term)
#pragma once

#include "cpu/matmul/gemm.h"

namespace fastmc::FASTMC_ISA {

// A call's weight as float32, and the gradients of the weight and the bias. Each sample has its own row of gradients,
// so their sum has one order, whichever threads computed them.
class TrilinearWeight {
 public:
  TrilinearWeight(const View& weight, Scratch& scratch);

  void start_gradient(int64_t batch, Scratch& scratch);
  void write_gradient(int64_t batch, Plane weight_grad, Plane bias_grad) const;

 private:
  friend class CentredScores;
  friend class FoldedQuery;
  enum Block { kContext, kQuery, kProduct, kBias };

  int64_t width_, padded_width_;
  Matrix blocks_;  // [3, width]
  Matrix grads_;   // [batch, 3 * padded + 1]
};

// One sample's query rows, folded with the weight.
class FoldedQuery {
 public:
  FoldedQuery(const TrilinearWeight& weight, Matrix query, int64_t count, Scratch& scratch);

  // Takes the gradients of `folded` and `query_term`. It overwrites `folded_grad` with the gradient of the query rows,
  // and stores this sample's share of the weight's gradient.
  void backward(int64_t sample, Matrix folded_grad, const float* query_term_grad) const;

  Matrix folded;      // [count, width]: q * w_product + w_context
  float* query_term;  // [count]: q . w_query

 private:
  friend class CentredScores;

  const TrilinearWeight& weight_;
  Matrix query_;
  int64_t count_;
};

}  // namespace fastmc::FASTMC_ISA
