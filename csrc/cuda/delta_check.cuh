// Checks whether delta = rowsum(O * dO), computed from the rounded output, is accurate enough, and corrects it if not.
//
// A score's gradient is dS = P * (dW - delta). If the values lie far from zero compared with their spread, that
// difference cancels, and what is left of it can be smaller than the rounding error of O. Each warp tests its first
// score tile for such cancellation. If it finds any, it also sums dS over each row. That sum would be 0 with the exact
// delta, so it is the correction to add. Other calls pay only for the test of the first tile.
#pragma once

#include "cuda/softmax.cuh"

namespace fastmc::gpu {

template <class T>
class DeltaCheck {
 public:
  using Scores = typename T::Scores;

  // Turns the check on. Lane r gives the size of the products that were summed into the delta of the warp's row r.
  FASTMC_DEVICE void begin(float term_norm) { state_ = kUndecided, term_norm_ = term_norm; }

  // Takes each tile of scores and dW in turn. The first one decides whether the errors are summed.
  FASTMC_DEVICE void inspect(const Scores& scores, const Scores& grads, const float (&delta)[Scores::kRows],
                             const RowStatistics (&statistics)[Scores::kRows], float exp2_scale) {
    if (state_ == kAccepted) return;
    if (state_ == kUndecided) state_ = cancels(scores, grads, delta) ? kCorrecting : kAccepted;
    if (state_ == kAccepted) return;
    Scores::for_each([&](int i, int j) {
      errors_[i] =
          fmaf(probability_of(scores.at[i][j], statistics[i], exp2_scale), grads.at[i][j] - delta[i], errors_[i]);
    });
  }

  // Corrects `delta` after the last tile, and turns the check off. Returns whether any warp of the block made a
  // correction, so the whole block must call it.
  FASTMC_DEVICE bool correct(float (&delta)[Scores::kRows]) {
    const bool changes = state_ == kCorrecting;
    state_ = kAccepted;
    if (changes) {
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) delta[i] += Scores::reduce_row(errors_[i], Sum());
    }
    return __syncthreads_or(changes);
  }

 private:
  // Values centred on zero give products no larger than the differences dW - delta, so they stay below this ratio.
  static constexpr float kMaxCancellation = 2;

  // Returns whether the products exceed kMaxCancellation times the differences, summed over the tile's visible scores.
  FASTMC_DEVICE bool cancels(const Scores& scores, const Scores& grads, const float (&delta)[Scores::kRows]) const {
    float norms = 0, differences = 0;
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const float term_norm = __shfl_sync(kAllLanes, term_norm_, Scores::row(i));
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) {
        if (scores.at[i][j] != -INFINITY) norms += term_norm, differences += fabsf(grads.at[i][j] - delta[i]);
      }
    }
    return reduce_lanes(norms - kMaxCancellation * differences, Sum()) > 0;
  }

  enum { kAccepted, kUndecided, kCorrecting } state_ = kAccepted;
  float term_norm_ = 0;
  float errors_[Scores::kRows] = {};  // over this lane's columns alone
};

}  // namespace fastmc::gpu
