// Checks whether delta = rowsum(O * dO), computed from the rounded output, is accurate enough, and corrects it if not.
//
// A score's gradient is dS = P * (dW - delta). If the values lie far from zero compared with their spread, that
// difference cancels, and what is left of it can be smaller than the rounding error of O. Each warp therefore adds up
// |dS| over all its keys, which shows how much is left. It also sums dS over each row. That sum would be 0 with the
// exact delta, so it is the correction to add. A call that needs none pays two additions for each score.
#pragma once

#include "cuda/softmax.cuh"

namespace fastmc::gpu {

template <class T>
class DeltaCheck {
 public:
  using Scores = typename T::Scores;

  // Lane r gives the size of the products that were summed into the delta of the warp's row r.
  FASTMC_DEVICE void begin(float term_norm) { excess_ = term_norm / kMaxCancellation; }

  // Takes each tile of dS in turn.
  FASTMC_DEVICE void add(const Scores& score_grads) {
    Scores::for_each([&](int i, int j) {
      errors_[i] += score_grads.at[i][j];
      excess_ -= fabsf(score_grads.at[i][j]);
    });
  }

  // Corrects `delta` after the last tile. Returns whether any warp of the block made a correction, so the whole block
  // must call it. After a second pass over the keys it always returns false.
  FASTMC_DEVICE bool correct(float (&delta)[Scores::kRows]) {
    const bool cancels = reduce_lanes(excess_, Sum()) > 0;
    excess_ = 0;
    if (cancels) {
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) delta[i] += Scores::reduce_row(errors_[i], Sum());
    }
    return __syncthreads_or(cancels);
  }

 private:
  // Values centred on zero give products no larger than the differences dW - delta, so they stay below this ratio,
  // unless most of the warp's queries put nearly all their weight on one key.
  static constexpr float kMaxCancellation = 2;

  float excess_ = 0;                  // Its sum over the warp is positive if the products exceed that ratio.
  float errors_[Scores::kRows] = {};  // over this lane's columns alone
};

}  // namespace fastmc::gpu
