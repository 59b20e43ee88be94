#include "cpu/vector/softmax.h"

namespace fastmc::FASTMC_ISA {

void softmax_columns_backward(Matrix weights, Matrix grads, int64_t rows, int64_t lanes) {
  for (int64_t lane = 0; lane < lanes; lane += kLanes) {
    const Matrix weight = weights.from_column(lane), grad = grads.from_column(lane);
    const MeanGradient mean = mean_gradient_columns(weight, grad, rows, splat(1));
    for (int64_t row = 0; row < rows; ++row) {
      store(grad[row], load(weight[row]) * mean.subtracted_from(load(grad[row])));
    }
  }
}

float max_row(const float* scores, int64_t count) {
  Vec largest = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = first_lanes(count - i) ? max(load(scores + i), largest) : largest;
  }
  return reduce_max(largest);
}

float exponentiate_row(float* scores, int64_t count, Vec shift) {
  return reduce_sum(cascade_sum(count, kLanes, [&](int64_t i) {
    const Vec weight = first_lanes(count - i) ? exp(load(scores + i) - shift) : Vec{};
    store(scores + i, weight);
    return weight;
  }));
}

void normalise_row(float* weights, int64_t count, int64_t width, float sum) {
  const Vec scale = softmax_scale(splat(sum));
  for (int64_t i = 0; i < width; i += kLanes) {
    store(weights + i, first_lanes(count - i) ? load(weights + i) * scale : Vec{});
  }
}

void softmax_row(float* scores, int64_t count, int64_t width) {
  normalise_row(scores, count, width, exponentiate_row(scores, count, softmax_shift(splat(max_row(scores, count)))));
}

float mean_gradient_row(const float* weights, const float* grads, int64_t count, float base) {
  return reduce_sum(cascade_sum(count, kLanes, [=](int64_t i) {
    return first_lanes(count - i) ? load(weights + i) * (load(grads + i) - base) : Vec{};
  }));
}

void softmax_row_backward(const float* weights, float* grads, int64_t count, int64_t width, MeanGradient mean) {
  for (int64_t i = 0; i < width; i += kLanes) {
    store(grads + i, first_lanes(count - i) ? load(weights + i) * mean.subtracted_from(load(grads + i)) : Vec{});
  }
}

void softmax_row_backward(const float* weights, float* grads, int64_t count, int64_t width) {
  const float rounded = mean_gradient_row(weights, grads, count, 0);
  const float residual = mean_gradient_row(weights, grads, count, rounded);
  softmax_row_backward(weights, grads, count, width, {splat(rounded), splat(residual)});
}

Matrix read_tile(Plane from, Positions queries, Positions keys, Scratch& scratch) {
  const int64_t begin = keys.count ? keys[0] : 0, span = keys.count ? keys[keys.count - 1] + 1 - begin : 0;
  const Matrix tile = new_matrix(span, queries.count, scratch);
  read_transposed(from.from_column(begin), queries, span, tile);
  // Compact the rows of the kept keys. This is safe in place, because a row only ever moves to a lower index.
  for (int64_t k = 0; keys.index && k < keys.count; ++k) read(tile, keys[k] - begin, queries.count, tile[k]);
  return tile;
}

void write_tile(Plane to, Positions queries, Positions keys, int64_t length, Matrix tile) {
  if (!to) return;
  Scratch scratch;
  const Matrix rows = new_matrix(queries.count, keys.count, scratch);
  read_transposed(tile, first_rows(keys.count), queries.count, rows);
  if (!keys.index) {
    const int64_t end = keys.first + keys.count;
    if (keys.first > 0) write_zeros(to, queries, keys.first);
    write(to.from_column(keys.first), queries, keys.count, rows);
    if (end < length) write_zeros(to.from_column(end), queries, length - end);
    return;
  }
  float* full_row = zero_matrix(1, length, scratch).data;
  for (int64_t i = 0; i < queries.count; ++i) {
    for (int64_t k = 0; k < keys.count; ++k) full_row[keys[k]] = rows[i][k];
    write(to, queries[i], length, full_row);
  }
}

}  // namespace fastmc::FASTMC_ISA
