// score = w_out . tanh(W [c*q; c*m; |c-q|; |c-m|; c; c.key0; c.key1] + offset) + bias
//
// The stories are dealt into one part for each thread. A part builds the features of a chunk of kept
// facts at a time, across stories, so they never leave the cache. Forward saves only the tanh.
#pragma once

#include "common/calls.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/maths.h"
#include "cpu/threads.h"

namespace fastmc::FASTMC_ISA {

struct GateScoresPlan {
  GateScoresPlan(const GateScores& call, Scratch& scratch);

  // Calls visit(tensor, first feature, width) for the blocks of W in `holder`: the call, or its gradients.
  template <class Visit>
  void for_each_block(const GateScores& holder, Visit visit) const {
    visit(holder.weight_pairs, 0, 4 * width);
    if (!has_matches) return;
    visit(holder.weight_facts, 4 * width, width);
    visit(holder.weight_match, 5 * width, 2);
  }

  const GateScores& call;
  int64_t batch, length, width, units;
  bool has_matches;
  int64_t features;
  const Order* orders;
  int workers;
  int64_t parts;
  const Positions* stories;  // by part
  Matrix weight;             // [units, features]
  float* weight_out;         // [units]
};

// Consecutive kept facts of one story, from row `row` of a chunk.
struct Run {
  int64_t story, slot, row;  // `slot` is the story's place in its part
  Positions facts;
};

// One part's stories, a chunk at a time.
class FactChunks {
 public:
  static constexpr int64_t kRows = 96;

  FactChunks(const GateScoresPlan& plan, int64_t part, Scratch& scratch);

  // Loads the next chunk's facts and builds their features. False when none are left.
  bool next();

  const Run* begin() const { return runs_; }
  const Run* end() const { return runs_ + run_count_; }

  const Positions stories;
  const Matrix question, memory;  // [stories, width]
  Matrix keys[2];                 // the same
  const Matrix facts, features;   // [rows, width], [rows, features]
  int64_t rows = 0;

 private:
  void build_features(int64_t slot, int64_t row);

  const GateScoresPlan& plan_;
  Run* const runs_;
  int64_t run_count_ = 0, slot_ = 0, done_ = 0;
};

// The `index`th key of every story, from a [B,2,width] tensor.
inline Plane key_plane(const View& keys, int index) {
  Plane plane(keys);
  if (!plane) return plane;
  plane.data = plane.row(index);
  plane.row_bytes = keys.stride[0] * item_size(keys.dtype);
  return plane;
}

}  // namespace fastmc::FASTMC_ISA
