// Trilinear scores for inputs that lie far from zero.
//
// With a mean of 100, scores are about 10,000 times what they differ by, and their rounding error swamps the softmax.
// So write c = c0 + c' and q = q0 + q', for offsets c0 and q0 that all of a sample's rows share:
//
//   score(c, q) = c . (q' * w_product) + q' . w_query  +  c' . (q0 * w_product + w_context)  +  a constant
//
// No softmax sees the constant, which is the large part. The softmax over the query does not see the row term either.
#pragma once

#include "cpu/kernels/trilinear.h"

namespace fastmc::FASTMC_ISA {

class CentredScores {
 public:
  // Where neither input has an offset, these are the query's own folded rows and terms, and the row terms are 0.
  CentredScores(const FoldedQuery& query, Matrix context, int64_t kept_rows, Scratch& scratch);

  bool has_offsets() const { return context_offset_; }

  // For up to a vector's worth of context rows.
  Vec row_terms(Matrix rows, int64_t count) const { return has_offsets() ? dot_centred(rows, count) : Vec{}; }

  Matrix folded;
  const float* term;

 private:
  Vec dot_centred(Matrix rows, int64_t count) const;

  int64_t width_;
  const float *context_offset_ = nullptr, *row_weight_ = nullptr;
};

}  // namespace fastmc::FASTMC_ISA
