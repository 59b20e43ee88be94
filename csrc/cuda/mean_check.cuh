// Decides whether a warp's means of dW, taken from the rounded output as O . dO, are accurate enough.
//
// A score's gradient is P * (dW - mean). If the values lie far from zero compared with their spread, that difference
// cancels, and what is left of it can be smaller than the rounding of O. The warp's first window shows whether that is
// so. If it is, the warp sums its gradients, which would come to 0 in each row with the right mean, and the sum is the
// correction. Other calls pay for the first window's test alone.
#pragma once

#include "cuda/softmax.cuh"

namespace fastmc::gpu {

template <class T>
class MeanCheck {
 public:
  using Scores = typename T::Scores;

  // Lane r gives the size of the terms that were summed for the mean of the warp's row r.
  FASTMC_DEVICE void start(float term_size) { state_ = kUndecided, term_size_ = term_size; }

  // Looks at a window of scores and dW.
  FASTMC_DEVICE void inspect(const Scores& scores, const Scores& grads, const float (&means)[Scores::kRows],
                             const RowStatistics (&statistics)[Scores::kRows], float unit) {
    if (state_ == kAccepted) return;
    if (state_ == kUndecided) state_ = cancels(scores, grads, means) ? kCorrecting : kAccepted;
    if (state_ == kAccepted) return;
    Scores::each([&](int i, int j) {
      errors_[i] = fmaf(weight_of(scores.at[i][j], statistics[i], unit), grads.at[i][j] - means[i], errors_[i]);
    });
  }

  // After the last window, for the whole block. Tells whether any warp's means have changed.
  FASTMC_DEVICE bool correct(float (&means)[Scores::kRows]) {
    const bool changes = state_ == kCorrecting;
    state_ = kAccepted;
    if (changes) {
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) means[i] += Scores::across_row(errors_[i], Sum());
    }
    return __syncthreads_or(changes);
  }

 private:
  // Values around zero give terms no larger than the differences.
  static constexpr float kMostCancellation = 2;

  FASTMC_DEVICE bool cancels(const Scores& scores, const Scores& grads, const float (&means)[Scores::kRows]) const {
    float terms = 0, differences = 0;
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const float term_size = __shfl_sync(kAllLanes, term_size_, Scores::row(i));
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) {
        if (scores.at[i][j] != -INFINITY) terms += term_size, differences += fabsf(grads.at[i][j] - means[i]);
      }
    }
    return across_lanes(terms - kMostCancellation * differences, Sum()) > 0;
  }

  enum { kAccepted, kUndecided, kCorrecting } state_ = kAccepted;
  float term_size_ = 0;
  float errors_[Scores::kRows] = {};  // over this lane's columns alone
};

}  // namespace fastmc::gpu
