#include "cpu/bi_attention/centred_scores.h"

namespace fastmc::FASTMC_ISA {
namespace {

// A column has an offset if its entries share a sign and the largest is less than this many times the smallest.
constexpr float kMaxRatio = 4;

Vec load_columns(const float* row, int64_t first, int64_t width) {
  return first + kLanes <= width ? load(row + first) : load(row + first, width - first);
}

// Writes each column's offset, or 0, and returns whether any column has one. The offset is the entry nearest to zero,
// so subtracting it makes no entry larger. For inputs around zero, the search stops after a few rows.
bool find_offsets(Matrix rows, int64_t count, int64_t width, float* offsets) {
  constexpr int64_t kRowsPerCheck = 8;
  bool found = false;
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec low = count > 1 ? load_columns(rows[0], i, width) : Vec{}, high = low, offset{};
    for (int64_t row = 1; row < count;) {
      for (const int64_t end = smaller(row + kRowsPerCheck, count); row < end; ++row) {
        const Vec x = load_columns(rows[row], i, width);
        low = min(x, low), high = max(x, high);
      }
      offset = low * kMaxRatio > high ? low : high * kMaxRatio < low ? high : Vec{};
      if (reduce_max(abs(offset)) == 0) break;
    }
    store(offsets + i, offset);
    found = found || reduce_max(abs(offset)) > 0;
  }
  return found;
}

}  // namespace

CentredScores::CentredScores(const FoldedQuery& query, Matrix context, int64_t kept_rows, Scratch& scratch)
    : folded(query.folded), query_term(query.query_term), width_(query.weight_.width_) {
  const Matrix offsets = new_matrix(2, width_, scratch);
  float *context_offset = offsets[0], *query_offset = offsets[1];
  const bool context_has_offsets = find_offsets(context, kept_rows, width_, context_offset);
  if (!find_offsets(query.query_, query.count_, width_, query_offset) && !context_has_offsets) return;

  const TrilinearWeight& weight = query.weight_;
  const float *w_context = weight.blocks_[weight.kContext], *w_product = weight.blocks_[weight.kProduct];
  float *query_terms = new_matrix(1, query.count_, scratch).data, *row_weight = new_matrix(1, width_, scratch).data;
  folded = new_matrix(query.count_, width_, scratch);
  for (int64_t j = 0; j < query.count_; ++j) {
    for (int64_t i = 0; i < width_; i += kLanes) {
      store(folded[j] + i, load(query.query_[j] + i) - load(query_offset + i));
    }
    query_terms[j] = dot(folded[j], weight.blocks_[weight.kQuery], width_);
    for (int64_t i = 0; i < width_; i += kLanes) store(folded[j] + i, load(folded[j] + i) * load(w_product + i));
  }
  for (int64_t i = 0; i < width_; i += kLanes) {
    store(row_weight + i, load(query_offset + i) * load(w_product + i) + load(w_context + i));
  }
  query_term = query_terms, context_offset_ = context_offset, row_weight_ = row_weight;
}

Vec CentredScores::dot_centred(Matrix rows, int64_t count) const {
  Vec products[kLanes] = {};
  for (int64_t i = 0; i < width_; i += kLanes) {
    const Vec offset = load(context_offset_ + i), weight = load(row_weight_ + i);
    FASTMC_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      if (r < count) products[r] += (load_columns(rows[r], i, width_) - offset) * weight;
    }
  }
  return row_sums(products);
}

}  // namespace fastmc::FASTMC_ISA
