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

// The softmax down one vector's lanes of `strip`, in place. adjust(row, stored) gives the score, or
// minus infinity to hide it.
template <class Adjust>
FASTMC_INLINE void softmax_down(Matrix strip, int64_t rows, Adjust adjust) {
  Vec largest = splat(-kInfinity);
  for (int64_t row = 0; row < rows; ++row) {
    const Vec score = adjust(row, load(strip[row]));
    store(strip[row], score);
    largest = max(score, largest);
  }
  const Vec shift = softmax_shift(largest);
  const Vec scale = softmax_scale(sum_in_runs(rows, 1, [&](int64_t row) {
    const Vec weight = exp(load(strip[row]) - shift);
    store(strip[row], weight);
    return weight;
  }));
  for (int64_t row = 0; row < rows; ++row) store(strip[row], load(strip[row]) * scale);
}

// Turns the gradient of a strip's weights into that of its scores, in place.
void softmax_down_backward(Matrix weights, Matrix grads, int64_t rows, int64_t lanes);

// The softmax of the first `count` scores of one row, in place, and zeros from there to `width`.
void softmax_along(float* scores, int64_t count, int64_t width);

// The same for a row's gradient.
void softmax_along_backward(const float* weights, float* grads, int64_t count, int64_t width);

// The strip of a [queries, keys] tensor.
Matrix read_strip(Plane from, Positions queries, Positions keys, Scratch& scratch);

// Writes whole rows of a [queries, length] tensor: the strip at `keys`, and zeros elsewhere.
void write_strip(Plane to, Positions queries, Positions keys, int64_t length, Matrix strip);

}  // namespace fastmc::FASTMC_ISA
