// Decides which weights of a warp's score tile survive dropout. common/dropout.h defines the mask.
//
// A weight's random bits mix the hash of its query with the hash of its key. Each of those hashes is computed by one
// lane, and shuffled to the other lanes that need it.
#pragma once

#include "common/dropout.h"
#include "cuda/scores.cuh"

namespace fastmc::gpu {

FASTMC_DEVICE bool survives(const Params& params, uint32_t query_hash, uint32_t key_hash) {
  return dropout_survives(query_hash, key_hash, params.dropout_cutoff);
}

// Dropout for score tiles whose rows are queries. If the call has no dropout, only the constructor and `drop` may be
// used.
template <class T>
class QueryDropout {
 public:
  using Scores = typename T::Scores;

  template <class Rows>
  FASTMC_DEVICE QueryDropout(const Params& params, const Sample& sample, const Rows& rows) : params_(params) {
    if (!params.seed) return;
    // A key's hash is that of its column plus the seed, and columns count from the sample's first key. Subtracting that
    // key from the seed once lets the main loop hash positions directly.
    seed_[0] = uint32_t(params.seed[0]), seed_[1] = uint32_t(params.seed[1]) - uint32_t(sample.keys.begin());
    query_hashes_.fill([&](int row) {
      const Coordinates at = rows.at(row, 0);
      return dropout_row_key(seed_, row_index(params, at.batch, at.head, at.query));
    });
  }

  // Returns the hash of this thread's row i. The whole warp must call this together.
  FASTMC_DEVICE uint32_t query_hash(int i) const { return query_hashes_.template at_row<Scores>(i); }

  // Calls visit(i, j, survived) for each of this thread's entries in the tile that starts at `first_key`.
  template <class Visit>
  FASTMC_DEVICE void for_each(int first_key, Visit visit) const {
    LaneVector<uint32_t, T::kWarpChunkSize> key_hashes;
    key_hashes.fill([&](int key) { return dropout_column_key(seed_, first_key + key); });
    uint32_t row_hashes[Scores::kRows];
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) row_hashes[i] = query_hash(i);
#pragma unroll
    for (int j = 0; j < Scores::kColumns; ++j) {
      const uint32_t key_hash = key_hashes.template at_column<Scores>(j);
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) visit(i, j, survives(params_, row_hashes[i], key_hash));
    }
  }

  // Clears the dropped weights, if there is dropout. The caller applies the gain of 1 / (1 - p).
  FASTMC_DEVICE void drop(Scores& weights, int first_key) const {
    if (!params_.seed) return;
    for_each(first_key, [&](int i, int j, bool survived) { weights.at[i][j] = survived ? weights.at[i][j] : 0.f; });
  }

 private:
  const Params& params_;
  int64_t seed_[2] = {};  // a copy in registers, so that the main loop does not wait for a load
  LaneVector<uint32_t, T::kWarpRows> query_hashes_;
};

}  // namespace fastmc::gpu
