// Checks whether delta = rowsum(O * dO), computed from the rounded output, is accurate enough, and corrects it if not.
//
// A score's gradient is dS = P * (dW - delta). If the values lie far from zero compared with their spread, that
// difference cancels, and what is left of it can be smaller than the rounding error of O. A warp compares the products
// that were summed into delta with what is left, in two ways:
//
// - with |dW - delta| in its first score tile, which is the finer test if all the values are alike;
// - with |dS| over all its keys, which finds the values that have the weight wherever they are.
//
// It also sums dS over each row. That sum would be 0 with the exact delta, so it is the correction to add. A call that
// needs none pays for the test of the first tile, and two additions for each score.
#pragma once

#include "cuda/softmax.cuh"

namespace fastmc::gpu {

template <class T>
class DeltaCheck {
 public:
  using Scores = typename T::Scores;

  // Turns the check on. Lane r gives the size of the products that were summed into the delta of the warp's row r.
  FASTMC_DEVICE void begin(float term_norm) { is_first_tile_ = true, excess_ = term_norm / kMaxWeightedCancellation; }

  // Takes each tile of scores and dW in turn, and tests the first.
  FASTMC_DEVICE void inspect(const Scores& scores, const Scores& grads, const float (&delta)[Scores::kRows]) {
    if (is_first_tile_ && cancels(scores, grads, delta)) excess_ = INFINITY;
    is_first_tile_ = false;
  }

  // Takes each tile of dS in turn, after `inspect`.
  FASTMC_DEVICE void add(const Scores& score_grads) {
    Scores::for_each([&](int i, int j) {
      errors_[i] += score_grads.at[i][j];
      excess_ -= fabsf(score_grads.at[i][j]);
    });
  }

  // Corrects `delta` after the last tile, and turns the check off. Returns whether any warp of the block made a
  // correction, so the whole block must call it.
  FASTMC_DEVICE bool correct(float (&delta)[Scores::kRows]) {
    const bool changes = !is_first_tile_ && reduce_lanes(excess_, Sum()) > 0;
    is_first_tile_ = false, excess_ = 0;
    if (changes) {
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) delta[i] += Scores::reduce_row(errors_[i], Sum());
    }
    return __syncthreads_or(changes);
  }

 private:
  // Values centred on zero give products no larger than the differences dW - delta, so they stay below this ratio.
  static constexpr float kMaxCancellation = 2;
  // The ratio to |dS| is allowed to be larger, because dS also shrinks when a query puts most of its weight on one key.
  static constexpr float kMaxWeightedCancellation = 8;

  // Returns whether the products exceed kMaxCancellation times the differences, summed over the tile's visible scores.
  FASTMC_DEVICE bool cancels(const Scores& scores, const Scores& grads, const float (&delta)[Scores::kRows]) const {
    float norms = 0, differences = 0;
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const float term_norm = __shfl_sync(kAllLanes, excess_, Scores::row(i)) * kMaxWeightedCancellation;
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) {
        if (scores.at[i][j] != -INFINITY) norms += term_norm, differences += fabsf(grads.at[i][j] - delta[i]);
      }
    }
    return reduce_lanes(norms - kMaxCancellation * differences, Sum()) > 0;
  }

  bool is_first_tile_ = false;
  float excess_ = 0;                  // If its sum over the warp is still positive at the end, delta is corrected.
  float errors_[Scores::kRows] = {};  // over this lane's columns alone
};

}  // namespace fastmc::gpu
