// The trilinear score, folded into one product:
//   score(c, q) = c . (q * w_product + w_context) + q . w_query
#pragma once

#include "cpu/kernels/gemm.h"

namespace fastmc::FASTMC_ISA {

// A call's weight, and its gradient with the bias's, kept apart by sample so that the sum has one order.
class TrilinearWeight {
 public:
  TrilinearWeight(const View& weight, Scratch& scratch);

  void start_gradient(int64_t batch, Scratch& scratch);
  void write_gradient(int64_t batch, Plane weight_grad, Plane bias_grad) const;

 private:
  friend class CentredScores;
  friend class FoldedQuery;
  enum Block { kContext, kQuery, kProduct, kBias };

  int64_t width_, padded_;
  Matrix blocks_;  // [3, width]
  Matrix grads_;   // [batch, 3 * padded + 1]
};

// One sample's query rows, ready to score a context.
class FoldedQuery {
 public:
  FoldedQuery(const TrilinearWeight& weight, Matrix query, int64_t count, Scratch& scratch);

  // Given the gradients of `folded` and `term`, overwrites the first with that of the query rows,
  // and records the sample's share of the weight's.
  void backward(int64_t sample, Matrix folded_grad, const float* term_grad) const;

  Matrix folded;  // [count, width]: q * w_product + w_context
  float* term;    // [count]: q . w_query

 private:
  friend class CentredScores;

  const TrilinearWeight& weight_;
  Matrix query_;
  int64_t count_;
};

}  // namespace fastmc::FASTMC_ISA
