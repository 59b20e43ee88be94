#include "cpu/kernels/strip.h"

namespace fastmc::FASTMC_ISA {

void softmax_down_backward(Matrix weights, Matrix grads, int64_t rows, int64_t lanes) {
  for (int64_t lane = 0; lane < lanes; lane += kLanes) {
    const Matrix weight = weights.from_column(lane), grad = grads.from_column(lane);
    const Vec mean = sum_in_runs(rows, 1, [&](int64_t row) { return load(weight[row]) * load(grad[row]); });
    // The results must cancel, and the mean's own rounding error would be left over in their sum.
    const Vec rest = sum_in_runs(rows, 1, [&](int64_t row) { return load(weight[row]) * (load(grad[row]) - mean); });
    for (int64_t row = 0; row < rows; ++row) store(grad[row], load(weight[row]) * (load(grad[row]) - mean - rest));
  }
}

void softmax_along(float* scores, int64_t count, int64_t width) {
  Vec largest = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec score = first_lanes(count - i) ? load(scores + i) : splat(-kInfinity);
    store(scores + i, score);
    largest = max(score, largest);
  }
  const Vec shift = softmax_shift(splat(max_of(largest)));
  const Vec sums = sum_in_runs(count, kLanes, [&](int64_t i) {
    const Vec weight = exp(load(scores + i) - shift);
    store(scores + i, weight);
    return weight;
  });
  const Vec scale = softmax_scale(splat(sum_of(sums)));
  for (int64_t i = 0; i < width; i += kLanes)
    store(scores + i, first_lanes(count - i) ? load(scores + i) * scale : Vec{});
}

void softmax_along_backward(const float* weights, float* grads, int64_t count, int64_t width) {
  const auto where_kept = [count](int64_t i, Vec x) { return first_lanes(count - i) ? x : Vec{}; };
  const float mean =
      sum_of(sum_in_runs(count, kLanes, [&](int64_t i) { return where_kept(i, load(weights + i) * load(grads + i)); }));
  for (int64_t i = 0; i < width; i += kLanes) {
    store(grads + i, where_kept(i, load(weights + i) * (load(grads + i) - mean)));
  }
}

Matrix read_strip(Plane from, Positions queries, Positions keys, Scratch& scratch) {
  const int64_t end = keys.count ? keys[keys.count - 1] + 1 : 0;
  const Matrix strip = new_matrix(end, queries.count, scratch);
  read_transposed(from, queries, end, strip);
  if (keys.index) read(strip, keys, queries.count, strip);  // closes the gaps; rows only move up
  return strip;
}

void write_strip(Plane to, Positions queries, Positions keys, int64_t length, Matrix strip) {
  if (!to) return;
  Scratch scratch;
  const Matrix rows = new_matrix(queries.count, keys.count, scratch);
  read_transposed(strip, first_rows(keys.count), queries.count, rows);
  if (!keys.index) {
    write(to, queries, keys.count, rows);
    if (keys.count < length) write_zeros(to.from_column(keys.count), queries, length - keys.count);
    return;
  }
  float* spread = zero_matrix(1, length, scratch).data;
  for (int64_t i = 0; i < queries.count; ++i) {
    for (int64_t k = 0; k < keys.count; ++k) spread[keys[k]] = rows[i][k];
    write(to, queries[i], length, spread);
  }
}

}  // namespace fastmc::FASTMC_ISA
