// The softmax and its gradient, for the attention kernels.
//
//   Forward    p = exp(s - max(s)) / sum(exp(s - max(s)))
//   Backward   ds = p * (dp - sum(p * dp))
//
// The kernels hold their scores as a transposed tile: a row for each kept key, and a column (a SIMD lane) for each
// query. A query's softmax then runs down a column, so it needs no reduction across lanes, and any number of keys
// wastes nothing. The `_columns` functions work on that layout. The `_row` functions are for a softmax along one row.
// `row_max` has its usual meaning, the largest score of one query, although here a query is a column.
#pragma once

#include "cpu/vector/maths.h"
#include "cpu/vector/rows.h"

namespace fastmc::FASTMC_ISA {

// The number of queries in a full tile.
constexpr int64_t kTileQueries = 64;

// These give the value to subtract before exp, and the factor to apply after it. If all of a query's keys are masked,
// its maximum is minus infinity and its sum is 0. Its weights must then be 0, not NaN.
FASTMC_INLINE Vec softmax_shift(Vec largest) { return largest == -kInfinity ? Vec{} : largest; }
FASTMC_INLINE Vec softmax_scale(Vec sum) { return sum == 0 ? sum : 1 / sum; }

// Multiplies the first kLanes columns by `scale`. Returns the larger of each column's maximum and `row_max`.
FASTMC_INLINE Vec scale_columns(Matrix scores, int64_t rows, float scale, Vec row_max) {
  const auto scaled = [=](int64_t row) {
    const Vec score = load(scores[row]) * scale;
    store(scores[row], score);
    return score;
  };
  Vec other_max = row_max;  // two chains, since each `max` waits for the one before
  int64_t row = 0;
  for (; row + 1 < rows; row += 2) row_max = max(scaled(row), row_max), other_max = max(scaled(row + 1), other_max);
  return max(row < rows ? max(scaled(row), row_max) : row_max, other_max);
}

// Replaces the first kLanes columns with exp(score - shift), and returns each column's sum.
FASTMC_INLINE Vec exponentiate_columns(Matrix scores, int64_t rows, Vec shift) {
  return cascade_sum(rows, 1, [=](int64_t row) {
    const Vec weight = exp(load(scores[row]) - shift);
    store(scores[row], weight);
    return weight;
  });
}

FASTMC_INLINE void multiply_columns(Matrix tile, int64_t rows, Vec factor) {
  for (int64_t row = 0; row < rows; ++row) store(tile[row], load(tile[row]) * factor);
}

// The term sum(p * dp) of the backward formula, which is a weighted mean of dp. It is held as a rounded value and the
// residual of that rounding. The scores' gradients must add up to 0, and a rounding error in the mean would remain in
// their sum.
struct MeanGradient {
  Vec rounded, residual;

  Vec subtracted_from(Vec grad) const { return grad - rounded - residual; }
};

// Returns the mean gradient of the first kLanes columns, whose weights add up to 1 once multiplied by `normaliser`.
FASTMC_INLINE MeanGradient mean_gradient_columns(Matrix weights, Matrix grads, int64_t rows, Vec normaliser) {
  const auto mean_minus = [=](Vec base) {
    return normaliser *
           cascade_sum(rows, 1, [=](int64_t row) { return load(weights[row]) * (load(grads[row]) - base); });
  };
  const Vec rounded = mean_minus(Vec{});
  return {rounded, mean_minus(rounded)};
}

// Turns `grads` from the gradient of a tile's weights into that of its scores, in place.
void softmax_columns_backward(Matrix weights, Matrix grads, int64_t rows, int64_t lanes);

// These are the three stages of a softmax over the first `count` scores of one row. exponentiate_row returns the sum,
// and normalise_row also writes zeros from `count` up to `width`.
float max_row(const float* scores, int64_t count);
float exponentiate_row(float* scores, int64_t count, Vec shift);
void normalise_row(float* weights, int64_t count, int64_t width, float sum);

// Runs all three stages, in place.
void softmax_row(float* scores, int64_t count, int64_t width);

// These turn `grads` from the gradient of a row's weights into that of its scores. The second form is for part of a
// longer row, whose mean gradient the caller has computed.
void softmax_row_backward(const float* weights, float* grads, int64_t count, int64_t width);
void softmax_row_backward(const float* weights, float* grads, int64_t count, int64_t width, MeanGradient mean);

// Returns the sum of weights * (grads - base) along a row.
float mean_gradient_row(const float* weights, const float* grads, int64_t count, float base);

// Reads the given queries and keys of a [queries, keys] tensor, such as a mask, as a transposed tile.
Matrix read_tile(Plane from, Positions queries, Positions keys, Scratch& scratch);

// Writes a transposed tile to whole rows of a [queries, length] tensor: its values at `keys`, and zeros elsewhere.
void write_tile(Plane to, Positions queries, Positions keys, int64_t length, Matrix tile);

}  // namespace fastmc::FASTMC_ISA
