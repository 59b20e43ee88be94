// The online softmax: each row's maximum and sum are updated as its scores arrive, one chunk at a time.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/params.h"

namespace fastmc::gpu {

// Returns the softmax's numerator. Subtracting before scaling gives exactly 1 at the maximum, however large the scores
// or a mask's values are.
FASTMC_DEVICE float shifted_exp(float score, float row_max, float exp2_scale) {
  return ptx::exp2((score - row_max) * exp2_scale);
}

// Replaces the maximum of a row with no visible score by 0, which avoids -inf - -inf.
FASTMC_DEVICE float safe_max(float row_max) { return row_max == -INFINITY ? 0.f : row_max; }

// An empty row gets an inverse sum of 0. A NaN in the sum is passed on.
FASTMC_DEVICE RowStatistics statistics_of(float row_max, float row_sum) {
  return {safe_max(row_max), row_sum == 0 ? 0.f : 1 / row_sum};
}

FASTMC_DEVICE float probability_of(float score, RowStatistics row, float exp2_scale) {
  return shifted_exp(score, row.row_max, exp2_scale) * row.inverse_sum;
}

template <class T>
struct OnlineSoftmax {
  using Scores = typename T::Scores;
  using Accumulator = typename T::Accumulator;

  float row_max[Scores::kRows];
  float lane_sum[Scores::kRows] = {};  // over this lane's columns alone
  Accumulator output;                  // the weighted sum of the values, not yet divided by the row's sum

  FASTMC_DEVICE OnlineSoftmax() {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) row_max[i] = -INFINITY;
  }

  // Replaces `scores` by their exponentials relative to the new maximum, and rescales the sums and the output to match.
  // The caller then adds the chunk's weighted values to `output`.
  FASTMC_DEVICE void update(Scores& scores, float exp2_scale) {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      float new_max = row_max[i];
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) new_max = fmaxf(new_max, scores.at[i][j]);
      new_max = Scores::reduce_row(new_max, Max());
      const float shift = safe_max(new_max), rescale = shifted_exp(row_max[i], shift, exp2_scale);
      float sum = 0;
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) {
        scores.at[i][j] = shifted_exp(scores.at[i][j], shift, exp2_scale);
        sum += scores.at[i][j];
      }
#pragma unroll
      for (int j = 0; j < Accumulator::kColumns; ++j) output.at[i][j] *= rescale;
      lane_sum[i] = fmaf(lane_sum[i], rescale, sum);
      row_max[i] = new_max;
    }
  }

  FASTMC_DEVICE float row_sum(int i) const { return Scores::reduce_row(lane_sum[i], Sum()); }
};

}  // namespace fastmc::gpu
