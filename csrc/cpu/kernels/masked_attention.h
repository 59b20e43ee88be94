// weights = dropout(softmax(scale * Q K^T + mask)),  output = weights V
//
// A task holds the kept keys and values of one sample and key head, and takes its queries a strip at a time. A strip
// spans only the keys that its queries can see, so padding and the keys outside a causal band or a window cost
// nothing. A long strip is taken in blocks of keys that stay in the cache. Backward needs nothing saved.
//
// A variable-length call runs on the same code: its samples are ranges of rows in one long sample.
#pragma once

#include <initializer_list>

#include "common/calls.h"
#include "common/dropout.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/strip.h"
#include "cpu/threads.h"

namespace fastmc::FASTMC_ISA {

// A strip of more than kLongStrip keys is taken in blocks of kKeyBlock.
constexpr int64_t kKeyBlock = 96, kLongStrip = 256;

// The sizes and padding of a call, and its division into tasks.
struct AttentionPlan {
  AttentionPlan(const MaskedAttention& call, Scratch& scratch);
  // `whole` is as_one_sample(call).
  AttentionPlan(const VarlenAttn& call, const MaskedAttention& whole, Scratch& scratch);

  const MaskedAttention& call;
  const Band band;
  const bool is_packed;  // whether the samples lie end to end
  const int64_t batch, heads, key_heads, group, query_length, key_length, width, value_width;
  const Order *const queries, *const keys;
  int64_t most_queries = 0, most_keys = 0;  // that a sample keeps
  int workers;
  int64_t splits;  // tasks that share one key head's strips, when there are too few heads for the threads
  bool is_uneven;  // whether one sample is a large share of the work

  bool has_single_keys() const {
    return most_keys <= 1 && most_queries <= kLanes && heads > 0 && !call.attn_mask.present() && !call.seed.present();
  }
  int64_t task_count() const { return batch * key_heads * splits; }

 private:
  AttentionPlan(const MaskedAttention& call, bool is_packed, int64_t batch, const Order* queries, const Order* keys);
};

// A run of one sample's kept keys, counted among the kept ones.
struct KeyRange {
  int64_t begin, count;

  int64_t end() const { return begin + count; }
  KeyRange block(int64_t first, int64_t most) const { return {begin + first, smaller(most, count - first)}; }
};

// Which of one sample's keys its queries may see.
class Visibility {
 public:
  Visibility(const AttentionPlan& plan, int64_t sample)
      : keys_(plan.keys[sample].kept()),
        shift_(plan.band.bottom_right ? plan.keys[sample].end() - plan.queries[sample].end() : 0),
        left_(plan.band.left),
        right_(plan.band.right) {}

  // The positions of the first and the last key that a query could see, whether or not there are such keys.
  int64_t first_seen(int64_t query) const { return query + shift_ - left_; }
  int64_t last_seen(int64_t query) const { return query + shift_ + right_; }

  // The keys from the first that one query sees to the last that another does.
  KeyRange between(int64_t from_query, int64_t to_query) const {
    const int64_t begin = count_before(first_seen(from_query)), end = count_before(last_seen(to_query) + 1);
    return {begin, end > begin ? end - begin : 0};
  }
  KeyRange seen_by_any(Positions queries) const { return between(queries[0], queries[queries.count - 1]); }
  KeyRange seen_by_all(Positions queries) const { return between(queries[queries.count - 1], queries[0]); }

  Positions positions(KeyRange range) const { return keys_.slice(range.begin, range.count); }

 private:
  int64_t count_before(int64_t position) const {
    if (keys_.index) return search(position);
    return position < keys_.first ? 0 : smaller(position - keys_.first, keys_.count);
  }
  int64_t search(int64_t position) const;

  Positions keys_;
  int64_t shift_, left_, right_;
};

// Up to kStripWidth queries of one head.
struct Strip {
  int64_t head;
  Positions rows;
  KeyRange keys;  // that any of them sees
};

// The running terms of a strip's softmax, with a lane for each query.
struct SoftmaxTerms {
  static constexpr int kVectors = kStripWidth / kLanes;
  Vec row_max[kVectors], sum[kVectors];
};

class AttentionTask {
 public:
  AttentionTask(const AttentionPlan& plan, int64_t index);

  // Asks for the task's first rows of these tensors. They lie too far apart for the processor to foresee.
  using Views = std::initializer_list<const View*>;
  void expect(Lookahead& ahead, Views by_query, Views by_key) const;

  // Copies the keys and values into compact rows: the heads' own lie far apart, in the same cache sets.
  void load_keys(Scratch& scratch);

  // Calls visit(strip) for this task's share of the strips.
  template <class Visit>
  void for_each_strip(Visit visit) const {
    int64_t turn = 0;
    for (int64_t head = first_head; head < first_head + plan.group; ++head) {
      for (int64_t first = 0; first < queries.count; first += kStripWidth) {
        const Positions rows = queries.kept().slice(first, kStripWidth);
        if (turn == split) visit(Strip{head, rows, visibility.seen_by_any(rows)});
        turn = turn + 1 == plan.splits ? 0 : turn + 1;
      }
    }
  }

  // These zero the padded rows of a [B,heads,L,width] tensor, and of a [B,key heads,S,width] one.
  void zero_padded_keys(const View& tensor, int64_t width) const;
  void zero_padded_queries(const View& tensor, int64_t width) const;

  // Fills `weights` [block's keys, queries] with exp(score - row_max), and zeros where a key is hidden. The row maxima
  // are the largest of the block's scores and of `earlier`'s, if given. The sums are the block's own.
  SoftmaxTerms exponentials(const Strip& strip, KeyRange block, Matrix transposed_queries, Matrix weights,
                            const SoftmaxTerms* earlier = nullptr) const;

  // Drops entries of a block in place.
  void apply_dropout(const Strip& strip, KeyRange block, Matrix entries) const;

  const AttentionPlan& plan;
  const int64_t sample, key_head, first_head, split;
  const Order queries, keys;
  const Visibility visibility;
  Matrix key, value;  // [kept keys, width], [kept keys, value_width]
};

// Asks for a block's rows of a task's own matrix.
inline void expect_rows(Lookahead& ahead, Matrix matrix, KeyRange block) {
  if (matrix.data && block.count > 0) ahead.add_steadily(matrix.from_row(block.begin), block.count);
}

// The forward pass for a few queries, with neither dropout nor returned weights.
void decode(const AttentionPlan& plan, const View& output);

// Both passes for a plan that `has_single_keys`.
void attend_single_key(const AttentionPlan& plan, const AttentionOutputs& outputs);
void attend_single_key_backward(const AttentionPlan& plan, const AttentionOutputs& grad_outputs,
                                const MaskedAttention& grads);

// scores = scale * scores under `count` entries of attn_mask. Hiding is a choice, not a sum, so it also hides NaN.
FASTMC_INLINE void apply_mask(float* scores, float scale, const float* mask, DType dtype, int64_t count) {
  const bool is_flag = dtype == DType::kBool;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec score = load(scores + i) * scale, entry = load(mask + i), biased = is_flag ? score : score + entry;
    store(scores + i, entry == (is_flag ? 0 : -kInfinity) ? splat(-kInfinity) : biased);
  }
}

}  // namespace fastmc::FASTMC_ISA
