// Which weights of a warp's window survive dropout. common/dropout.h defines the mask.
//
// A weight's bits mix the hash of its query with the hash of its key. A warp computes each of those hashes in one
// lane alone, which shuffles it to the others.
#pragma once

#include "common/dropout.h"
#include "cuda/scores.cuh"

namespace fastmc::gpu {

FASTMC_DEVICE bool survives(const Problem& problem, uint32_t query_hash, uint32_t key_hash) {
  return dropout_survives(query_hash, key_hash, problem.dropout_cutoff);
}

// For windows whose rows are queries. Without dropout it may be made, but not used.
template <class T>
class QueryDropout {
 public:
  using Scores = typename T::Scores;

  template <class Rows>
  FASTMC_DEVICE QueryDropout(const Problem& problem, const Sample& sample, const Rows& rows) : problem_(problem) {
    if (!problem.seed) return;
    // A key's hash starts from its column plus the seed, and columns count from the sample's first key.
    seed_[0] = uint32_t(problem.seed[0]), seed_[1] = uint32_t(problem.seed[1]) - uint32_t(sample.keys.begin());
    query_hashes_.fill([&](int row) {
      const Coordinates at = rows.at(row, 0);
      return dropout_row_key(seed_, row_index(problem, at.batch, at.head, at.query));
    });
  }

  // Of this thread's row i. The whole warp must ask.
  FASTMC_DEVICE uint32_t query_hash(int i) const { return query_hashes_.template at_row<Scores>(i); }

  // Calls visit(i, j, whether it survives) for each entry of the window that starts at `first_key`.
  template <class Visit>
  FASTMC_DEVICE void each(int first_key, Visit visit) const {
    LaneVector<uint32_t, T::kWarpStep> key_hashes;
    key_hashes.fill([&](int key) { return dropout_column_key(seed_, first_key + key); });
    uint32_t row_hashes[Scores::kRows];
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) row_hashes[i] = query_hash(i);
#pragma unroll
    for (int j = 0; j < Scores::kColumns; ++j) {
      const uint32_t key_hash = key_hashes.template at_column<Scores>(j);
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) visit(i, j, survives(problem_, row_hashes[i], key_hash));
    }
  }

  // Clears the dropped weights, if there is dropout. The gain is left to the caller.
  FASTMC_DEVICE void drop(Scores& weights, int first_key) const {
    if (!problem_.seed) return;
    each(first_key, [&](int i, int j, bool kept) { weights.at[i][j] = kept ? weights.at[i][j] : 0.f; });
  }

 private:
  const Problem& problem_;
  int64_t seed_[2] = {};  // a copy, so that a step waits for no load
  LaneVector<uint32_t, T::kWarpRows> query_hashes_;
};

}  // namespace fastmc::gpu
