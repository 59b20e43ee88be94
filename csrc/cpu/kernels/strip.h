// Attention scores as a strip: a row for each kept key, and a lane for each of up to kStripWidth
// queries. The softmax then runs down the rows with no sum across lanes, and a ragged number of keys
// wastes nothing.
#pragma once

#include "cpu/kernels/maths.h"
#include "cpu/kernels/rows.h"

namespace fastmc::FASTMC_ISA {

constexpr int64_t kStripWidth = 64;

// Where everything is hidden, the largest score is minus infinity and the weights must come out as 0.
FASTMC_INLINE Vec softmax_shift(Vec largest) { return largest == -kInfinity ? Vec{} : largest; }
FASTMC_INLINE Vec softmax_scale(Vec sum) { return sum == 0 ? sum : 1 / sum; }

// Multiplies one vector's lanes of `scores` by `scale`, and returns the largest of them and of `row_max`.
FASTMC_INLINE Vec scale_down(Matrix scores, int64_t rows, float scale, Vec row_max) {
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

// Turns one vector's lanes of `scores` into exp(score - shift), and returns their sum.
FASTMC_INLINE Vec exponentiate_down(Matrix scores, int64_t rows, Vec shift) {
  return sum_in_runs(rows, 1, [=](int64_t row) {
    const Vec weight = exp(load(scores[row]) - shift);
    store(scores[row], weight);
    return weight;
  });
}

FASTMC_INLINE void multiply_down(Matrix strip, int64_t rows, Vec factor) {
  for (int64_t row = 0; row < rows; ++row) store(strip[row], load(strip[row]) * factor);
}

// The weighted mean of a softmax's gradients, in two parts. The scores' gradients must cancel, and the mean's own
// rounding error would be left over in their sum.
struct MeanGradient {
  Vec rounded, rest;

  Vec subtracted_from(Vec grad) const { return grad - rounded - rest; }
};

// For one vector's lanes, with weights that add up to 1 once multiplied by `normaliser`.
FASTMC_INLINE MeanGradient mean_down(Matrix weights, Matrix grads, int64_t rows, Vec normaliser) {
  const auto mean_beyond = [=](Vec base) {
    return normaliser *
           sum_in_runs(rows, 1, [=](int64_t row) { return load(weights[row]) * (load(grads[row]) - base); });
  };
  const Vec rounded = mean_beyond(Vec{});
  return {rounded, mean_beyond(rounded)};
}

// Turns the gradient of a strip's weights into that of its scores, in place.
void softmax_down_backward(Matrix weights, Matrix grads, int64_t rows, int64_t lanes);

// The three stages of a softmax along the first `count` scores of one row. The second returns the sum, and the third
// writes zeros from `count` to `width`.
float max_along(const float* scores, int64_t count);
float exponentiate_along(float* scores, int64_t count, Vec shift);
void normalise_along(float* weights, int64_t count, int64_t width, float sum);

// The softmax of the first `count` scores of one row, in place, and zeros from there to `width`.
void softmax_along(float* scores, int64_t count, int64_t width);

// The same for a row's gradient. The second form is for part of a longer row, whose mean gradient is known.
void softmax_along_backward(const float* weights, float* grads, int64_t count, int64_t width);
void softmax_along_backward(const float* weights, float* grads, int64_t count, int64_t width, MeanGradient mean);

// The sum of weights * (grads - base) along a row.
float mean_along(const float* weights, const float* grads, int64_t count, float base);

// The strip of a [queries, keys] tensor.
Matrix read_strip(Plane from, Positions queries, Positions keys, Scratch& scratch);

// Writes whole rows of a [queries, length] tensor: the strip at `keys`, and zeros elsewhere.
void write_strip(Plane to, Positions queries, Positions keys, int64_t length, Matrix strip);

}  // namespace fastmc::FASTMC_ISA
