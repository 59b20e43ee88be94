#include "cpu/kernels/masked_attention.h"

#include <algorithm>

namespace fastmc::FASTMC_ISA {
namespace {

// A range of keys as the rows of a block, cut to fit it.
KeyRange within(KeyRange block, KeyRange range) {
  const int64_t begin = std::clamp<int64_t>(range.begin - block.begin, 0, block.count);
  return {begin, std::clamp<int64_t>(range.end() - block.begin, begin, block.count) - begin};
}

// How far each query of a vector lies behind the first.
Ints lane_offsets(Positions queries) {
  if (!queries.index) return lane_numbers(std::make_index_sequence<kLanes>());
  int32_t offsets[kLanes] = {};
  for (int64_t i = 1; i < queries.count; ++i) offsets[i] = int32_t(queries[i] - queries[0]);
  return load(offsets);
}

int32_t saturated(int64_t x) { return int32_t(std::clamp<int64_t>(x, INT32_MIN, INT32_MAX)); }

// Where a position's heads lie together, the first head's task zeros them all, in one long run.
void zero_heads(const View& tensor, int64_t sample, Positions heads, Positions rows, int64_t width) {
  if (rows.count == 0) return;
  if (tensor.stride[1] == width) {
    if (heads.first == 0) write_zeros({tensor, sample, 0}, rows, tensor.size[1] * width);
    return;
  }
  for (int64_t i = 0; i < heads.count; ++i) write_zeros({tensor, sample, heads[i]}, rows, width);
}

}  // namespace

AttentionPlan::AttentionPlan(const MaskedAttention& call, Scratch& scratch)
    : AttentionPlan(
          call, false, call.query.size[0],
          read_padding(call.query_mask, call.query.size[0], call.query.size[2], "masked_attention: query_mask",
                       scratch),
          read_padding(call.key_mask, call.key.size[0], call.key.size[2], "masked_attention: key_mask", scratch)) {}

AttentionPlan::AttentionPlan(const VarlenAttn& call, const MaskedAttention& whole, Scratch& scratch)
    : AttentionPlan(whole, true, call.cu_seq_q.size[0] - 1,
                    read_offsets(call.cu_seq_q, call.query.size[0], call.max_q, "q", scratch),
                    read_offsets(call.cu_seq_k, call.key.size[0], call.max_k, "k", scratch)) {}

AttentionPlan::AttentionPlan(const MaskedAttention& call, bool is_packed, int64_t batch, const Order* queries,
                             const Order* keys)
    : call(call),
      band(band_of(call)),
      is_packed(is_packed),
      batch(batch),
      heads(call.query.size[1]),
      key_heads(call.key.size[1]),
      group(key_heads ? heads / key_heads : 0),
      query_length(call.query.size[2]),
      key_length(call.key.size[2]),
      width(call.query.size[3]),
      value_width(call.value.size[3]),
      queries(queries),
      keys(keys) {
  double total = 1, heaviest = 0;  // scores of one head
  for (int64_t b = 0; b < batch; ++b) {
    // Reading a row costs about as much as multiplying it by 8 others.
    const double scores =
        double(queries[b].all.count + 8) * (std::min(keys[b].count, band.left + band.right + kStripWidth) + 8);
    total += scores;
    heaviest = std::max(heaviest, scores);
    most_queries = std::max(most_queries, queries[b].count);
    most_keys = std::max(most_keys, keys[b].count);
  }
  workers = workers_for(total * heads * (width + value_width));
  is_uneven = heaviest * 8 * workers > total;
  // Unless the heads already deal out evenly, no task should be more than half of a thread's share.
  const bool deals_evenly = batch * key_heads % workers == 0 && heaviest * batch < 1.1 * total;
  const double wanted = 2 * workers * heaviest / (total * std::max<int64_t>(key_heads, 1));
  const int64_t strips = std::max<int64_t>(group * ceil_div(most_queries, kStripWidth), 1);
  splits = workers == 1 || deals_evenly ? 1 : std::min(int64_t(wanted) + 1, strips);
}

int64_t Visibility::search(int64_t position) const {
  const int64_t* first = keys_.index + keys_.first;
  return std::lower_bound(first, first + keys_.count, position) - first;
}

AttentionTask::AttentionTask(const AttentionPlan& plan, int64_t index)
    : plan(plan),
      sample(index / plan.splits / plan.key_heads),
      key_head(index / plan.splits % plan.key_heads),
      first_head(key_head * plan.group),
      split(index % plan.splits),
      queries(plan.queries[sample]),
      keys(plan.keys[sample]),
      visibility(plan, sample) {}

void AttentionTask::expect(Lookahead& ahead, Views by_query, Views by_key) const {
  const auto add = [&](const View& tensor, int64_t head, const Order& order) {
    ahead.add({tensor, sample, head}, order.kept().slice(0, kStripWidth), tensor.size[3]);
  };
  for (const View* tensor : by_query) add(*tensor, first_head, queries);
  for (const View* tensor : by_key) add(*tensor, key_head, keys);
}

void AttentionTask::load_keys(Scratch& scratch) {
  key = gather(Plane(plan.call.key, sample, key_head), keys.kept(), plan.width, scratch);
  value = gather(Plane(plan.call.value, sample, key_head), keys.kept(), plan.value_width, scratch);
}

void AttentionTask::zero_padded_queries(const View& tensor, int64_t width) const {
  if (split == 0) zero_heads(tensor, sample, {nullptr, first_head, plan.group}, queries.padded(), width);
}

void AttentionTask::zero_padded_keys(const View& tensor, int64_t width) const {
  zero_heads(tensor, sample, {nullptr, key_head, 1}, keys.padded(), width);
}

SoftmaxTerms AttentionTask::exponentials(const Strip& strip, KeyRange block, Matrix transposed_queries, Matrix weights,
                                         const SoftmaxTerms* earlier) const {
  const MaskedAttention& call = plan.call;
  const Positions rows = strip.rows, positions = visibility.positions(block);
  gemm({block.count, rows.count, plan.width}, key.from_row(block.begin), transposed_queries, weights);

  float scale = float(call.scale);
  if (call.attn_mask.present()) {
    Scratch temporary;
    const Matrix mask = read_strip(Plane(call.attn_mask, sample, strip.head), rows, positions, temporary);
    for (int64_t k = 0; k < block.count; ++k) apply_mask(weights[k], scale, mask[k], call.attn_mask.dtype, rows.count);
    scale = 1;
  }
  SoftmaxTerms terms;
  for (int64_t lane = 0, v = 0; lane < rows.count; lane += kLanes, ++v) {
    const Positions own = rows.slice(lane, kLanes);
    const Matrix scores = weights.from_column(lane);
    const KeyRange any = within(block, visibility.seen_by_any(own)), all = within(block, visibility.seen_by_all(own));
    Vec row_max = earlier ? earlier->row_max[v] : splat(-kInfinity);

    // At the edges of the band, some of the vector's queries see a key and others do not.
    const auto scale_edge = [&](int64_t begin, int64_t end) {
      if (begin >= end) return;
      const Ints offsets = lane_offsets(own);
      const int64_t first_seen = visibility.first_seen(own[0]), last_seen = visibility.last_seen(own[0]);
      for (int64_t k = begin; k < end; ++k) {
        Vec score = offsets >= saturated(positions[k] - last_seen) ? load(scores[k]) * scale : splat(-kInfinity);
        score = offsets <= saturated(positions[k] - first_seen) ? score : splat(-kInfinity);
        store(scores[k], score);
        row_max = max(score, row_max);
      }
    };
    if (all.count == 0) {
      scale_edge(any.begin, any.end());
    } else {
      scale_edge(any.begin, all.begin);
      row_max = scale_down(scores.from_row(all.begin), all.count, scale, row_max);
      scale_edge(all.end(), any.end());
    }
    terms.row_max[v] = row_max;
    terms.sum[v] = exponentiate_down(scores.from_row(any.begin), any.count, softmax_shift(row_max));
    for (int64_t k = 0; k < any.begin; ++k) store(scores[k], Vec{});
    for (int64_t k = any.end(); k < block.count; ++k) store(scores[k], Vec{});
  }
  return terms;
}

void AttentionTask::apply_dropout(const Strip& strip, KeyRange block, Matrix entries) const {
  if (!plan.call.seed.present()) return;
  const auto* seed = static_cast<const int64_t*>(plan.call.seed.data);
  const int32_t threshold = int32_t(dropout_threshold(plan.call.dropout_p));
  const float gain = dropout_gain(plan.call.dropout_p);
  const int64_t first_row = ((plan.is_packed ? 0 : sample) * plan.heads + strip.head) * plan.query_length;
  const int64_t lanes = strip.rows.count, first_key = keys.all.first;
  int32_t row_keys[kStripWidth] = {};
  for (int64_t i = 0; i < lanes; ++i) row_keys[i] = int32_t(dropout_row_key(seed, first_row + strip.rows[i]));
  const Positions positions = visibility.positions(block);
  for (int64_t k = 0; k < block.count; ++k) {
    const uint32_t column_key = dropout_column_key(seed, positions[k] - first_key);
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      const Ints bits = Ints(dropout_bits(Words(load(row_keys + lane)), column_key));
      store(entries[k] + lane, load(entries[k] + lane) * (bits >= threshold ? splat(gain) : Vec{}));
    }
  }
}

}  // namespace fastmc::FASTMC_ISA
