// weights = dropout(softmax(scale * Q K^T + mask)),  output = weights V
//
// A task holds the kept keys and values of one sample and key head, and takes its queries a strip at
// a time. A strip spans all the keys that its queries can see, so its softmax is exact and backward
// needs nothing saved. Padded keys, padded queries and the keys past a causal strip cost nothing.
#pragma once

#include <initializer_list>

#include "common/calls.h"
#include "common/dropout.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/kernels/strip.h"
#include "cpu/threads.h"

namespace fastmc::FASTMC_ISA {

// The sizes and padding of a call, and its division into tasks.
struct AttentionPlan {
  AttentionPlan(const MaskedAttention& call, Scratch& scratch);

  // How many of a sample's kept keys the query at `position` may see.
  int64_t visible_count(int64_t sample, int64_t position) const;

  const MaskedAttention& call;
  int64_t batch, heads, key_heads, group, query_length, key_length, width, value_width;
  const Order *queries, *keys;
  int workers;
  int64_t splits;  // tasks that share one key head's strips, when there are too few heads for the threads

  int64_t task_count() const { return batch * key_heads * splits; }
};

class AttentionTask {
 public:
  AttentionTask(const AttentionPlan& plan, int64_t index);

  // Asks for the task's first rows of these tensors. They lie too far apart for the processor to foresee.
  using Views = std::initializer_list<const View*>;
  void expect(Lookahead& ahead, Views by_query, Views by_key) const;

  // Copies the keys and values into compact rows: the heads' own lie far apart, in the same cache sets.
  void load_keys(Scratch& scratch);

  // Calls visit(head, queries) for this task's share of the strips.
  template <class Visit>
  void for_each_strip(Visit visit) const {
    int64_t turn = 0;
    for (int64_t head = first_head; head < first_head + plan.group; ++head) {
      for (int64_t first = 0; first < queries.count; first += kStripWidth) {
        if (turn == split) visit(head, queries.kept().slice(first, kStripWidth));
        turn = turn + 1 == plan.splits ? 0 : turn + 1;
      }
    }
  }

  // These zero the padded rows of a [B,heads,L,width] tensor, and of a [B,key heads,S,width] one.
  void zero_padded_keys(const View& tensor, int64_t width) const;
  void zero_padded_queries(const View& tensor, int64_t width) const;

  int64_t visible_count(int64_t position) const { return plan.visible_count(sample, position); }
  Positions visible_keys(Positions rows) const { return keys.kept().slice(0, visible_count(rows[rows.count - 1])); }

  // The strip of weights before dropout, from the queries transposed to [width, rows].
  Matrix softmax_strip(int64_t head, Positions rows, Matrix turned_queries, Scratch& scratch) const;

  // to = dropout(from)
  void apply_dropout(int64_t head, Positions rows, Matrix from, Matrix to) const;

  const AttentionPlan& plan;
  int64_t sample, key_head, first_head, split;
  Order queries, keys;
  Matrix key, value;  // [kept keys, width], [kept keys, value_width]
};

// The forward pass for a few queries, with neither dropout nor returned weights.
void decode(const AttentionPlan& plan, const View& output);

// scores = scale * scores under `count` entries of attn_mask. Hiding is a choice, not a sum, so it also hides NaN.
FASTMC_INLINE void apply_mask(float* scores, float scale, const float* mask, DType dtype, int64_t count) {
  const bool is_flag = dtype == DType::kBool;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec score = load(scores + i) * scale, entry = load(mask + i), biased = is_flag ? score : score + entry;
    store(scores + i, entry == (is_flag ? 0 : -kInfinity) ? splat(-kInfinity) : biased);
  }
}

}  // namespace fastmc::FASTMC_ISA
