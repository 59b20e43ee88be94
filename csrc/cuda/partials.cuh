// Joins the results of attending to separate parts of the keys.
//
// A partial result is the row's maximum, its sum, and then its weighted values, not yet divided by the sum.
#pragma once

#include "cuda/memory.cuh"
#include "cuda/softmax.cuh"

namespace fastmc::gpu {

// One column of a partial result.
struct Partial {
  float row_max = -INFINITY, row_sum = 0, value = 0;

  // Joins `count` partial results that lie `pitch` floats apart, always in the same order.
  FASTMC_DEVICE Partial(const float* parts, int count, int pitch, int column, float unit) {
#pragma unroll 8
    for (int k = 0; k < count; ++k) row_max = fmaxf(row_max, parts[k * pitch]);
#pragma unroll 8
    for (int k = 0; k < count; ++k) {
      const float* part = parts + k * pitch;
      const float shrink = exponential(part[0], usable(row_max), unit);
      row_sum = fmaf(part[1], shrink, row_sum);
      value = fmaf(part[kPartialHeader + column], shrink, value);
    }
  }

  FASTMC_DEVICE void save(float* part, int column) const {
    if (column == 0) part[0] = row_max, part[1] = row_sum;
    part[kPartialHeader + column] = value;
  }

  // Writes the output, once every key is in.
  FASTMC_DEVICE void finish(const Problem& problem, int batch, int head, int query, int column) const {
    const RowStatistics statistics = statistics_of(row_max, row_sum);
    const float factor = statistics.inverse_sum * problem.dropout_gain;
    const int64_t offset = offset_of(problem.output, batch, head, query, column);
    with_any_data(problem.output, [&](auto* data) { round_into(data[offset], factor == 0 ? 0.f : value * factor); });
    if (problem.statistics && column == 0) problem.statistics[row_index(problem, batch, head, query)] = statistics;
  }
};

}  // namespace fastmc::gpu
