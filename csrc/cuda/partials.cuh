// Merges the results of attending to separate parts of the keys.
//
// The partial result of part k is the row's maximum m_k, its sum of exponentials l_k, and its output O_k, not yet
// divided by that sum. With m the largest m_k:
//
//   l = sum of l_k * exp(m_k - m)      O = (sum of O_k * exp(m_k - m)) / l
#pragma once

#include "cuda/memory.cuh"
#include "cuda/softmax.cuh"

namespace fastmc::gpu {

// One column of a partial result.
struct Partial {
  float row_max = -INFINITY, row_sum = 0, value = 0;

  // Merges `count` partial results that lie `pitch` floats apart. The order is fixed, so the bits are repeatable.
  FASTMC_DEVICE Partial(const float* parts, int count, int pitch, int column, float exp2_scale) {
#pragma unroll 8
    for (int k = 0; k < count; ++k) row_max = fmaxf(row_max, parts[k * pitch + kPartialMax]);
#pragma unroll 8
    for (int k = 0; k < count; ++k) {
      const float* part = parts + k * pitch;
      const float rescale = shifted_exp(part[kPartialMax], safe_max(row_max), exp2_scale);
      row_sum = fmaf(part[kPartialSum], rescale, row_sum);
      value = fmaf(part[kPartialHeader + column], rescale, value);
    }
  }

  FASTMC_DEVICE void store(float* part, int column) const {
    if (column == 0) part[kPartialMax] = row_max, part[kPartialSum] = row_sum;
    part[kPartialHeader + column] = value;
  }

  // Normalises and writes the output, and saves the row statistics. Every part of the keys must have been merged.
  FASTMC_DEVICE void finish(const Params& params, int batch, int head, int query, int column) const {
    const RowStatistics statistics = statistics_of(row_max, row_sum);
    const float factor = statistics.inverse_sum * params.dropout_gain;
    const int64_t offset = offset_of(params.output, batch, head, query, column);
    dispatch_float_dtype(params.output,
                         [&](auto* data) { store_rounded(data[offset], factor == 0 ? 0.f : value * factor); });
    if (params.statistics && column == 0) params.statistics[row_index(params, batch, head, query)] = statistics;
  }
};

}  // namespace fastmc::gpu
