// Trilinear scores for inputs that lie far from zero.
//
// With a mean of 100, the scores are about 10,000 times larger than their differences, and their rounding error swamps
// the softmax. So write c = c0 + c' and q = q0 + q', for offsets c0 and q0 that all of a sample's rows share:
//
//   score(c, q) = c . (q' * w_product) + q' . w_query  +  c' . (q0 * w_product + w_context)  +  a constant
//                     `folded`          `query_term`               the row term
//
// The constant is the large part, and is dropped, since it cancels in every softmax. The row term is the same for all
// of a context row's scores, so only the softmax over the context needs it.
#pragma once

#include "cpu/bi_attention/trilinear.h"

namespace fastmc::FASTMC_ISA {

class CentredScores {
 public:
  // If neither input has an offset, `folded` and `query_term` are those of `query`, and the row terms are 0.
  CentredScores(const FoldedQuery& query, Matrix context, int64_t kept_rows, Scratch& scratch);

  bool has_offsets() const { return context_offset_; }

  // Returns the row terms of up to kLanes context rows, one in each lane.
  Vec row_terms(Matrix rows, int64_t count) const { return has_offsets() ? dot_centred(rows, count) : Vec{}; }

  Matrix folded;
  const float* query_term;

 private:
  Vec dot_centred(Matrix rows, int64_t count) const;

  int64_t width_;
  const float *context_offset_ = nullptr, *row_weight_ = nullptr;
};

}  // namespace fastmc::FASTMC_ISA
