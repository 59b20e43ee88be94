// Attention for a few queries: the keys take the lanes, and keys and values are read in place, once.
//
// A task takes several key heads of one sample, and finishes each stage for all of them before the
// next. One head's stage is a short chain of dependent steps; side by side they overlap.
#include <algorithm>

#include "cpu/kernels/dot_rows.h"
#include "cpu/kernels/masked_attention.h"

namespace fastmc::FASTMC_ISA {
namespace {

void apply_row_mask(const Plane& attn_mask, int64_t query, Positions keys, float* scores) {
  if (keys.count == 0) return;
  Scratch scratch;
  const int64_t begin = keys[0], span = keys[keys.count - 1] + 1 - begin;
  float* mask = gather(attn_mask.from_column(begin), {nullptr, query, 1}, span, scratch).data;
  for (int64_t k = 0; keys.index && k < keys.count; ++k) mask[k] = mask[keys[k] - begin];
  apply_mask(scores, 1, mask, attn_mask.dtype, keys.count);
}

void decode_heads(const AttentionPlan& plan, int64_t sample, Positions key_heads, const View& output,
                  Scratch& scratch) {
  const MaskedAttention& call = plan.call;
  const Visibility visibility(plan, sample);
  const Positions queries = plan.queries[sample].kept(), padded = plan.queries[sample].padded();
  const KeyRange visible = queries.count ? visibility.seen_by_any(queries) : KeyRange{0, 0};
  const Positions keys = visibility.positions(visible);
  const int64_t first_head = key_heads.first * plan.group, heads = key_heads.count * plan.group;
  const int64_t rows = heads * queries.count, group_rows = plan.group * queries.count;  // by head, then query
  const Matrix query = new_matrix(rows, plan.width, scratch), weights = new_matrix(rows, keys.count, scratch);
  const Matrix result = new_matrix(rows, plan.value_width, scratch);

  for (int64_t h = 0; h < heads; ++h) {
    const Plane source(call.query, sample, first_head + h);
    for (int64_t i = 0; i < queries.count; ++i) read(source, queries[i], plan.width, query[h * queries.count + i]);
  }
  for (int64_t k = 0; k < key_heads.count; ++k) {
    dot_rows({group_rows, keys.count, plan.width}, query.from_row(k * group_rows), {call.key, sample, key_heads[k]},
             keys, weights.from_row(k * group_rows));
  }
  multiply(weights, float(call.scale), rows, keys.count);
  for (int64_t i = 0; i < queries.count; ++i) {
    const KeyRange own = visibility.between(queries[i], queries[i]);
    const int64_t too_early = smaller(own.begin - visible.begin, keys.count), count = too_early + own.count;
    for (int64_t h = 0; h < heads; ++h) {
      float* scores = weights[h * queries.count + i];
      if (call.attn_mask.present())
        apply_row_mask({call.attn_mask, sample, first_head + h}, queries[i], keys.slice(0, count), scores);
      std::fill_n(scores, too_early, -kInfinity);
      softmax_along(scores, count, keys.count);
    }
  }
  for (int64_t k = 0; k < key_heads.count; ++k) {
    Scratch copy;
    const Matrix value = borrow({call.value, sample, key_heads[k]}, keys, plan.value_width, copy);
    gemm({group_rows, plan.value_width, keys.count}, weights.from_row(k * group_rows), value,
         result.from_row(k * group_rows));
  }
  for (int64_t h = 0; h < heads; ++h) {
    const Plane target(output, sample, first_head + h);
    for (int64_t i = 0; i < queries.count; ++i)
      write(target, queries[i], plan.value_width, result[h * queries.count + i]);
    if (padded.count) write_zeros(target, padded, plan.value_width);
  }
}

}  // namespace

void decode(const AttentionPlan& plan, const View& output) {
  // Up to 8 key heads to a task, but fewer if the threads would lack tasks.
  const int64_t each = std::clamp<int64_t>(plan.batch * plan.key_heads / (4 * plan.workers), 1, 8);
  const int64_t tasks = ceil_div(plan.key_heads, each);
  const auto run_task = [&](int64_t index, Scratch& scratch) {
    decode_heads(plan, index / tasks, first_rows(plan.key_heads).slice(index % tasks * each, each), output, scratch);
  };
  parallel(plan.batch * tasks, plan.workers, run_task, plan.is_uneven);
}

}  // namespace fastmc::FASTMC_ISA
