#include "cpu/kernels/masked_attention.h"

#include <algorithm>

namespace fastmc::FASTMC_ISA {
namespace {

// Every query in a vector sees the first `shared` keys and its own number `further`, `farthest` in all at most.
struct Horizon {
  int64_t shared, farthest;
  Ints further;
};

Horizon horizon_of(const AttentionTask& task, Positions rows) {
  const int64_t shared = task.visible_count(rows[0]), farthest = task.visible_count(rows[rows.count - 1]);
  int32_t further[kLanes] = {};
  for (int64_t i = 1; shared < farthest && i < rows.count; ++i)
    further[i] = int32_t(task.visible_count(rows[i]) - shared);
  return {shared, farthest, load(further)};
}

// Where a position's heads lie together, the first head's task zeros them all, in one long run.
void zero_heads(const View& tensor, int64_t sample, Positions heads, Positions rows, int64_t width) {
  if (tensor.stride[1] == width) {
    if (heads.first == 0) write_zeros({tensor, sample, 0}, rows, tensor.size[1] * width);
    return;
  }
  for (int64_t i = 0; i < heads.count; ++i) write_zeros({tensor, sample, heads[i]}, rows, width);
}

}  // namespace

AttentionPlan::AttentionPlan(const MaskedAttention& call, Scratch& scratch)
    : call(call),
      batch(call.query.size[0]),
      heads(call.query.size[1]),
      key_heads(call.key.size[1]),
      group(key_heads ? heads / key_heads : 0),
      query_length(call.query.size[2]),
      key_length(call.key.size[2]),
      width(call.query.size[3]),
      value_width(call.value.size[3]),
      queries(read_padding(call.query_mask, batch, query_length, "masked_attention: query_mask", scratch)),
      keys(read_padding(call.key_mask, batch, key_length, "masked_attention: key_mask", scratch)) {
  // Reading a row costs about as much as multiplying it by 8 others.
  workers =
      workers_for(double(heads) * (query_length + 8) * (total_kept(keys, batch) + 8 * batch) * (width + value_width));
  const int64_t whole = std::max<int64_t>(batch * key_heads, 1), strips = group * ceil_div(query_length, kStripWidth);
  splits = workers == 1 ? 1 : std::clamp<int64_t>(ceil_div(2 * workers, whole), 1, std::max<int64_t>(strips, 1));
}

int64_t AttentionPlan::visible_count(int64_t sample, int64_t position) const {
  const Order& own = keys[sample];
  if (call.causal == Causal::kNone) return own.count;
  const int64_t last = call.causal == Causal::kTopLeft ? position : position + own.end() - queries[sample].end();
  const int64_t* index = own.all.index;
  return index ? std::upper_bound(index, index + own.count, last) - index : std::clamp<int64_t>(last + 1, 0, own.count);
}

AttentionTask::AttentionTask(const AttentionPlan& plan, int64_t index)
    : plan(plan),
      sample(index / plan.splits / plan.key_heads),
      key_head(index / plan.splits % plan.key_heads),
      first_head(key_head * plan.group),
      split(index % plan.splits),
      queries(plan.queries[sample]),
      keys(plan.keys[sample]) {}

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

Matrix AttentionTask::softmax_strip(int64_t head, Positions rows, Matrix turned_queries, Scratch& scratch) const {
  const MaskedAttention& call = plan.call;
  const Positions visible = visible_keys(rows);
  const Matrix strip = new_matrix(visible.count, rows.count, scratch);
  gemm({visible.count, rows.count, plan.width}, key, turned_queries, strip);

  float scale = float(call.scale);
  if (call.attn_mask.present()) {
    Scratch temporary;
    const Matrix mask = read_strip(Plane(call.attn_mask, sample, head), rows, visible, temporary);
    for (int64_t k = 0; k < visible.count; ++k) apply_mask(strip[k], scale, mask[k], call.attn_mask.dtype, rows.count);
    scale = 1;
  }
  for (int64_t lane = 0; lane < rows.count; lane += kLanes) {
    const Horizon horizon = horizon_of(*this, rows.slice(lane, kLanes));
    softmax_down(strip.from_column(lane), horizon.farthest, [=](int64_t row, Vec product) {
      Vec score = product * scale;
      if (row >= horizon.shared) score = horizon.further > int32_t(row - horizon.shared) ? score : splat(-kInfinity);
      return score;
    });
    for (int64_t row = horizon.farthest; row < visible.count; ++row) store(strip[row] + lane, Vec{});
  }
  return strip;
}

void AttentionTask::apply_dropout(int64_t head, Positions rows, Matrix from, Matrix to) const {
  const auto* seed = static_cast<const int64_t*>(plan.call.seed.data);
  const int32_t threshold = int32_t(dropout_threshold(plan.call.dropout_p));
  const float gain = dropout_gain(plan.call.dropout_p);
  const int64_t first_row = (sample * plan.heads + head) * plan.query_length;
  int32_t row_keys[kStripWidth] = {};
  for (int64_t i = 0; i < rows.count; ++i) {
    row_keys[i] = int32_t(dropout_row_key(seed, first_row + rows[i]));
  }
  const Positions visible = visible_keys(rows);
  for (int64_t k = 0; k < visible.count; ++k) {
    const uint32_t column_key = dropout_column_key(seed, visible[k]);
    for (int64_t lane = 0; lane < rows.count; lane += kLanes) {
      const Ints bits = Ints(dropout_bits(Words(load(row_keys + lane)), column_key));
      store(to[k] + lane, load(from[k] + lane) * (bits >= threshold ? splat(gain) : Vec{}));
    }
  }
}

}  // namespace fastmc::FASTMC_ISA
