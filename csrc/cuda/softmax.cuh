// The softmax of rows whose scores arrive a step at a time.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/problem.h"

namespace fastmc::gpu {

// Subtracting first is exact at the maximum, however large the scores or a mask's values are.
FASTMC_DEVICE float exponential(float score, float row_max, float unit) { return ptx::exp2((score - row_max) * unit); }

// A row that has seen nothing would otherwise compute -inf - -inf.
FASTMC_DEVICE float usable(float row_max) { return row_max == -INFINITY ? 0.f : row_max; }

// A NaN in the sum stays one.
FASTMC_DEVICE RowStatistics statistics_of(float row_max, float row_sum) {
  return {usable(row_max), row_sum == 0 ? 0.f : 1 / row_sum};
}

FASTMC_DEVICE float weight_of(float score, RowStatistics row, float unit) {
  return exponential(score, row.row_max, unit) * row.inverse_sum;
}

template <class T>
struct OnlineSoftmax {
  using Scores = typename T::Scores;
  using Sums = typename T::Sums;

  float row_max[Scores::kRows];
  float lane_sum[Scores::kRows] = {};  // over this lane's columns alone
  Sums values;                         // weighted, and not yet divided by the sum

  FASTMC_DEVICE OnlineSoftmax() {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) row_max[i] = -INFINITY;
  }

  // Turns `scores` into weights relative to the new maximum, and rescales what has been summed to match.
  FASTMC_DEVICE void absorb(Scores& scores, float unit) {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      float highest = row_max[i];
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) highest = fmaxf(highest, scores.at[i][j]);
      highest = Scores::across_row(highest, Max());
      const float base = usable(highest), shrink = exponential(row_max[i], base, unit);
      float sum = 0;
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) sum += scores.at[i][j] = exponential(scores.at[i][j], base, unit);
#pragma unroll
      for (int j = 0; j < Sums::kColumns; ++j) values.at[i][j] *= shrink;
      lane_sum[i] = fmaf(lane_sum[i], shrink, sum);
      row_max[i] = highest;
    }
  }

  FASTMC_DEVICE float row_sum(int i) const { return Scores::across_row(lane_sum[i], Sum()); }
};

}  // namespace fastmc::gpu
