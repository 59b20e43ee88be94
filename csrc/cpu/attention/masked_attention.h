// Masked and variable-length attention. With P the weights before dropout and W those after it:
//
//   Forward    S = scale * Q K^T + mask,   P = softmax(S),   W = dropout(P),   O = W V
//   Backward   dV = W^T dO,   dP = dropout(dO V^T + dW),   dS = P * (dP - sum(P * dP)),
//              dK = scale * dS^T Q,   dQ = scale * dS K,   d mask = dS
//
// dW is the gradient of the returned weights, if any. Backward recomputes P, so nothing is saved.
//
// A task copies the kept keys and values of one sample and key head, and takes its queries a tile at a time, with the
// scores transposed as softmax.h describes. A tile spans only the keys that its queries can see, so padding and the
// keys outside a causal band or a window cost nothing. A tile with many keys is taken in blocks that stay in the cache.
//
// A variable-length call runs on the same code: its samples are ranges of rows in one long sample. Calls with very few
// queries (decode.cpp) or at most one key (single_key.cpp) have their own kernels.
#pragma once

#include <initializer_list>

#include "common/calls.h"
#include "common/dropout.h"
#include "cpu/matmul/multiplier.h"
#include "cpu/runtime/threads.h"
#include "cpu/vector/prefetcher.h"
#include "cpu/vector/softmax.h"

namespace fastmc::FASTMC_ISA {

// A tile that sees more than kMaxUnblockedKeys keys takes them in blocks of kKeyBlock.
constexpr int64_t kKeyBlock = 96, kMaxUnblockedKeys = 256;

// The sizes and padding of a call, and its division into tasks.
struct AttentionProblem {
  AttentionProblem(const MaskedAttention& call, Scratch& scratch);
  // `as_masked` is as_one_sample(call), and must outlive this object.
  AttentionProblem(const VarlenAttn& call, const MaskedAttention& as_masked, Scratch& scratch);

  const MaskedAttention& call;
  const Band band;
  const bool is_packed;  // whether the samples lie end to end
  // `group_size` is the number of query heads that share one key head.
  const int64_t batch, heads, key_heads, group_size, query_length, key_length, width, value_width;
  const SampleLayout *const queries, *const keys;  // by sample
  int64_t max_queries = 0, max_keys = 0;           // the most that any sample keeps
  Multiplier multiplier;
  int workers;
  int64_t splits;  // tasks that share one key head's tiles, when there are too few heads for the threads
  bool is_uneven;  // whether one sample is a large share of the work

  bool has_single_keys() const {
    return max_keys <= 1 && max_queries <= kLanes && heads > 0 && !call.attn_mask.present() && !call.seed.present();
  }
  int64_t task_count() const { return batch * key_heads * splits; }

 private:
  AttentionProblem(const MaskedAttention& call, bool is_packed, int64_t batch, const SampleLayout* queries,
                   const SampleLayout* keys);
};

// A range of one sample's keys. It counts kept keys only, so it indexes the task's compact copy of them.
struct KeyRange {
  int64_t begin, count;

  int64_t end() const { return begin + count; }
  KeyRange block(int64_t first, int64_t max_count) const { return {begin + first, smaller(max_count, count - first)}; }
};

// Works out which of one sample's keys each query may see, under causal masking and the window.
class Visibility {
 public:
  Visibility(const AttentionProblem& problem, int64_t sample)
      : keys_(problem.keys[sample].kept()),
        diagonal_(problem.band.bottom_right ? problem.keys[sample].end() - problem.queries[sample].end() : 0),
        left_(problem.band.left),
        right_(problem.band.right) {}

  // The positions of the first and the last key that a query could see, whether or not there are such keys.
  int64_t first_seen(int64_t query) const { return query + diagonal_ - left_; }
  int64_t last_seen(int64_t query) const { return query + diagonal_ + right_; }

  // Returns the kept keys from the first that `from_query` sees to the last that `to_query` sees.
  KeyRange between(int64_t from_query, int64_t to_query) const {
    const int64_t begin = count_before(first_seen(from_query)), end = count_before(last_seen(to_query) + 1);
    return {begin, end > begin ? end - begin : 0};
  }
  KeyRange seen_by_any(Positions queries) const { return between(queries[0], queries[queries.count - 1]); }
  KeyRange seen_by_all(Positions queries) const { return between(queries[queries.count - 1], queries[0]); }

  Positions positions(KeyRange range) const { return keys_.slice(range.begin, range.count); }

 private:
  // Returns how many kept keys lie before `position`.
  int64_t count_before(int64_t position) const {
    if (keys_.index) return search(position);
    return position < keys_.first ? 0 : smaller(position - keys_.first, keys_.count);
  }
  int64_t search(int64_t position) const;

  Positions keys_;
  int64_t diagonal_, left_, right_;  // query i is on the diagonal with key i + diagonal_
};

// Up to kTileQueries kept queries of one head.
struct QueryTile {
  int64_t head;
  Positions rows;
  KeyRange keys;  // the keys that at least one of the queries sees, from where a factor can be cut
};

// The statistics of a tile's online softmax: each query's largest score, and its sum of exponentials.
struct SoftmaxStats {
  static constexpr int kVectors = kTileQueries / kLanes;
  Vec row_max[kVectors], row_sum[kVectors];
};

// One thread's unit of work: one key head of one sample with all its query heads, or one of the `splits` of that.
class AttentionTask {
 public:
  AttentionTask(const AttentionProblem& problem, int64_t index);

  // Queues the task's first rows of these tensors, which are indexed by query or by key. The rows of one head lie too
  // far apart for the hardware prefetcher.
  using Views = std::initializer_list<const View*>;
  void prefetch_first_rows(Prefetcher& prefetcher, Views by_query, Views by_key) const;

  // Copies the kept keys and values into compact rows. In the tensors, a head's rows lie far apart and compete for the
  // same cache sets. It also makes the factors that forward or backward needs.
  void load_keys(bool for_backward, Scratch& scratch);

  // Calls visit(tile) for each of this task's tiles. The splits of a key head take its tiles in turn.
  template <class Visit>
  void for_each_tile(Visit visit) const {
    int64_t owner = 0;
    for (int64_t head = first_head; head < first_head + problem.group_size; ++head) {
      for (int64_t first = 0; first < queries.count; first += kTileQueries) {
        const Positions rows = queries.kept().slice(first, kTileQueries);
        const KeyRange seen = visibility.seen_by_any(rows);
        const int64_t unseen = problem.multiplier.rounds() ? seen.begin % problem.multiplier.depth_unit() : 0;
        if (owner == split) visit(QueryTile{head, rows, {seen.begin - unseen, seen.count + unseen}});
        owner = owner + 1 == problem.splits ? 0 : owner + 1;
      }
    }
  }

  // These zero the padded rows of a [B,key heads,S,width] tensor and of a [B,heads,L,width] tensor, respectively.
  void zero_padded_keys(const View& tensor, int64_t width) const;
  void zero_padded_queries(const View& tensor, int64_t width) const;

  // Fills `weights` [block's keys, queries] with exp(score - row_max), and with zeros where a key is masked. The
  // returned row_max covers this block and, if given, the `earlier` ones. The returned sums cover this block alone.
  // `transposed_queries` is a right factor.
  SoftmaxStats compute_exponentials(const QueryTile& tile, KeyRange block, Matrix transposed_queries, Matrix weights,
                                    const SoftmaxStats* earlier = nullptr) const;

  // Applies the dropout mask and its scale to a block's weights, or to their gradients, in place.
  void apply_dropout(const QueryTile& tile, KeyRange block, Matrix entries) const;

  const AttentionProblem& problem;
  const int64_t sample, key_head, first_head, split;
  const SampleLayout queries, keys;
  const Visibility visibility;
  Matrix key, value;  // [kept keys, width], [kept keys, value_width]
  // The factors of those two: K and V on the left, V^T on the left, and K on the right.
  LeftOperand left_key, left_value, left_transposed_value;
  Matrix right_key;
};

// Queues a block's rows of one of the task's scratch matrices for prefetching.
inline void prefetch_block(Prefetcher& prefetcher, Matrix matrix, KeyRange block) {
  if (matrix.data && block.count > 0) prefetcher.add_span(matrix.from_row(block.begin), block.count);
}

// Runs forward for a few queries, with neither dropout nor returned weights.
void decode(const AttentionProblem& problem, const View& output);

// These run forward and backward for a problem that `has_single_keys`.
void attend_single_key(const AttentionProblem& problem, const AttentionOutputs& outputs);
void attend_single_key_backward(const AttentionProblem& problem, const AttentionOutputs& grad_outputs,
                                const MaskedAttention& grads);

// Scales `count` scores and applies attn_mask to them. A masked score is replaced by minus infinity, rather than having
// it added, so that a NaN there is masked too.
FASTMC_INLINE void apply_mask(float* scores, float scale, const float* mask, DType dtype, int64_t count) {
  const bool is_bool = dtype == DType::kBool;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec score = load(scores + i) * scale, entry = load(mask + i), biased = is_bool ? score : score + entry;
    store(scores + i, entry == (is_bool ? 0 : -kInfinity) ? splat(-kInfinity) : biased);
  }
}

}  // namespace fastmc::FASTMC_ISA
