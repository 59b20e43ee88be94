#include "cpu/attention/masked_attention.h"

#include <algorithm>

#include "cpu/runtime/matrix_unit.h"

namespace fastmc::FASTMC_ISA {
namespace {

// Clips `range` to `block`, and counts the result from the block's first key.
KeyRange clip_to_block(KeyRange block, KeyRange range) {
  const int64_t begin = std::clamp<int64_t>(range.begin - block.begin, 0, block.count);
  return {begin, std::clamp<int64_t>(range.end() - block.begin, begin, block.count) - begin};
}

// Returns each query's position relative to the first query, one in each lane.
Ints lane_offsets(Positions queries) {
  if (!queries.index) return lane_numbers(std::make_index_sequence<kLanes>());
  int32_t offsets[kLanes] = {};
  for (int64_t i = 1; i < queries.count; ++i) offsets[i] = int32_t(queries[i] - queries[0]);
  return load(offsets);
}

int32_t clamp_to_int32(int64_t x) { return int32_t(std::clamp<int64_t>(x, INT32_MIN, INT32_MAX)); }

// Zeros the given rows of some heads. If each position's heads are adjacent in memory, the task of the first head zeros
// all the heads at once, and the other tasks do nothing.
void zero_heads(const View& tensor, int64_t sample, Positions heads, Positions rows, int64_t width) {
  if (rows.count == 0) return;
  if (tensor.stride[1] == width) {
    if (heads.first == 0) write_zeros({tensor, sample, 0}, rows, tensor.size[1] * width);
    return;
  }
  for (int64_t i = 0; i < heads.count; ++i) write_zeros({tensor, sample, heads[i]}, rows, width);
}

}  // namespace

AttentionProblem::AttentionProblem(const MaskedAttention& call, Scratch& scratch)
    : AttentionProblem(
          call, false, call.query.size[0],
          read_padding(call.query_mask, call.query.size[0], call.query.size[2], "masked_attention: query_mask",
                       scratch),
          read_padding(call.key_mask, call.key.size[0], call.key.size[2], "masked_attention: key_mask", scratch)) {}

AttentionProblem::AttentionProblem(const VarlenAttn& call, const MaskedAttention& as_masked, Scratch& scratch)
    : AttentionProblem(as_masked, true, call.cu_seq_q.size[0] - 1,
                       read_offsets(call.cu_seq_q, call.query.size[0], call.max_q, "q", scratch),
                       read_offsets(call.cu_seq_k, call.key.size[0], call.max_k, "k", scratch)) {}

AttentionProblem::AttentionProblem(const MaskedAttention& call, bool is_packed, int64_t batch,
                                   const SampleLayout* queries, const SampleLayout* keys)
    : call(call),
      band(band_of(call)),
      is_packed(is_packed),
      batch(batch),
      heads(call.query.size[1]),
      key_heads(call.key.size[1]),
      group_size(key_heads ? heads / key_heads : 0),
      query_length(call.query.size[2]),
      key_length(call.key.size[2]),
      width(call.query.size[3]),
      value_width(call.value.size[3]),
      queries(queries),
      keys(keys) {
  double total_scores = 1, largest_scores = 0;  // the scores of one head: in all samples, and in the largest
  for (int64_t b = 0; b < batch; ++b) {
    // Reading a row costs about as much as multiplying it by 8 others.
    const double scores =
        double(queries[b].all.count + 8) * (std::min(keys[b].count, band.left + band.right + kTileQueries) + 8);
    total_scores += scores;
    largest_scores = std::max(largest_scores, scores);
    max_queries = std::max(max_queries, queries[b].count);
    max_keys = std::max(max_keys, keys[b].count);
  }
  if (!call.need_weights) multiplier = Multiplier(terms_for_attention(call.precision, max_queries, max_keys));
  workers = workers_for(total_scores * heads * (width + value_width));
  is_uneven = largest_scores * 8 * workers > total_scores;
  // Unless whole key heads already divide evenly among the threads, split them until no task is more than half of a
  // thread's work.
  const bool divides_evenly = batch * key_heads % workers == 0 && largest_scores * batch < 1.1 * total_scores;
  const double wanted_splits = 2 * workers * largest_scores / (total_scores * std::max<int64_t>(key_heads, 1));
  const int64_t tiles = std::max<int64_t>(group_size * ceil_div(max_queries, kTileQueries), 1);
  splits = workers == 1 || divides_evenly ? 1 : std::min(int64_t(wanted_splits) + 1, tiles);
}

int64_t Visibility::search(int64_t position) const {
  const int64_t* first = keys_.index + keys_.first;
  return std::lower_bound(first, first + keys_.count, position) - first;
}

AttentionTask::AttentionTask(const AttentionProblem& problem, int64_t index)
    : problem(problem),
      sample(index / problem.splits / problem.key_heads),
      key_head(index / problem.splits % problem.key_heads),
      first_head(key_head * problem.group_size),
      split(index % problem.splits),
      queries(problem.queries[sample]),
      keys(problem.keys[sample]),
      visibility(problem, sample) {}

void AttentionTask::prefetch_first_rows(Prefetcher& prefetcher, Views by_query, Views by_key) const {
  const auto add = [&](const View& tensor, int64_t head, const SampleLayout& layout) {
    prefetcher.add({tensor, sample, head}, layout.kept().slice(0, kTileQueries), tensor.size[3]);
  };
  for (const View* tensor : by_query) add(*tensor, first_head, queries);
  for (const View* tensor : by_key) add(*tensor, key_head, keys);
}

void AttentionTask::load_keys(bool for_backward, Scratch& scratch) {
  key = gather(Plane(problem.call.key, sample, key_head), keys.kept(), problem.width, scratch);
  value = gather(Plane(problem.call.value, sample, key_head), keys.kept(), problem.value_width, scratch);
  const Multiplier& multiplier = problem.multiplier;
  left_key = multiplier.left(key, keys.count, problem.width, scratch);
  if (for_backward) {
    left_value = multiplier.left(value, keys.count, problem.value_width, scratch);
    right_key = multiplier.right(key, keys.count, problem.width, scratch);
  } else {
    left_transposed_value = multiplier.left(transposed(value), problem.value_width, keys.count, scratch);
  }
}

void AttentionTask::zero_padded_queries(const View& tensor, int64_t width) const {
  if (split == 0) zero_heads(tensor, sample, {nullptr, first_head, problem.group_size}, queries.padded(), width);
}

void AttentionTask::zero_padded_keys(const View& tensor, int64_t width) const {
  zero_heads(tensor, sample, {nullptr, key_head, 1}, keys.padded(), width);
}

SoftmaxStats AttentionTask::compute_exponentials(const QueryTile& tile, KeyRange block, Matrix transposed_queries,
                                                 Matrix weights, const SoftmaxStats* earlier) const {
  const MaskedAttention& call = problem.call;
  const Positions rows = tile.rows, positions = visibility.positions(block);
  problem.multiplier.multiply({block.count, rows.count, problem.width}, left_key.from_row(block.begin),
                              transposed_queries, weights);

  float scale = float(call.scale);
  if (call.attn_mask.present()) {
    Scratch mask_scratch;
    const Matrix mask = read_tile(Plane(call.attn_mask, sample, tile.head), rows, positions, mask_scratch);
    for (int64_t k = 0; k < block.count; ++k) apply_mask(weights[k], scale, mask[k], call.attn_mask.dtype, rows.count);
    scale = 1;
  }
  SoftmaxStats stats;
  for (int64_t lane = 0, v = 0; lane < rows.count; lane += kLanes, ++v) {
    const Positions lane_queries = rows.slice(lane, kLanes);
    const Matrix scores = weights.from_column(lane);
    // Keys that all of this vector's queries see need no masking, and keys that none of them sees need no exp.
    const KeyRange any_sees = clip_to_block(block, visibility.seen_by_any(lane_queries)),
                   all_see = clip_to_block(block, visibility.seen_by_all(lane_queries));
    Vec row_max = earlier ? earlier->row_max[v] : splat(-kInfinity);

    // At the edges of the band, some of the vector's queries see a key and others do not.
    const auto scale_edge = [&](int64_t begin, int64_t end) {
      if (begin >= end) return;
      const Ints offsets = lane_offsets(lane_queries);
      const int64_t first_seen = visibility.first_seen(lane_queries[0]);
      const int64_t last_seen = visibility.last_seen(lane_queries[0]);
      for (int64_t k = begin; k < end; ++k) {
        Vec score = offsets >= clamp_to_int32(positions[k] - last_seen) ? load(scores[k]) * scale : splat(-kInfinity);
        score = offsets <= clamp_to_int32(positions[k] - first_seen) ? score : splat(-kInfinity);
        store(scores[k], score);
        row_max = max(score, row_max);
      }
    };
    if (all_see.count == 0) {
      scale_edge(any_sees.begin, any_sees.end());
    } else {
      scale_edge(any_sees.begin, all_see.begin);
      row_max = scale_columns(scores.from_row(all_see.begin), all_see.count, scale, row_max);
      scale_edge(all_see.end(), any_sees.end());
    }
    stats.row_max[v] = row_max;
    stats.row_sum[v] = exponentiate_columns(scores.from_row(any_sees.begin), any_sees.count, softmax_shift(row_max));
    for (int64_t k = 0; k < any_sees.begin; ++k) store(scores[k], Vec{});
    for (int64_t k = any_sees.end(); k < block.count; ++k) store(scores[k], Vec{});
  }
  return stats;
}

void AttentionTask::apply_dropout(const QueryTile& tile, KeyRange block, Matrix entries) const {
  if (!problem.call.seed.present()) return;
  const auto* seed = static_cast<const int64_t*>(problem.call.seed.data);
  const int32_t threshold = int32_t(dropout_threshold(problem.call.dropout_p));
  const float gain = dropout_gain(problem.call.dropout_p);
  const int64_t first_row = ((problem.is_packed ? 0 : sample) * problem.heads + tile.head) * problem.query_length;
  const int64_t lanes = tile.rows.count, first_key = keys.all.first;
  int32_t row_keys[kTileQueries] = {};
  for (int64_t i = 0; i < lanes; ++i) row_keys[i] = int32_t(dropout_row_key(seed, first_row + tile.rows[i]));
  const Positions positions = visibility.positions(block);
  for (int64_t k = 0; k < block.count; ++k) {
    const uint32_t column_key = dropout_column_key(seed, positions[k] - first_key);
    for (int64_t lane = 0; lane < lanes; lane += kLanes) {
      const Ints bits = Ints(dropout_bits(UInts(load(row_keys + lane)), column_key));
      store(entries[k] + lane, load(entries[k] + lane) * (bits >= threshold ? splat(gain) : Vec{}));
    }
  }
}

}  // namespace fastmc::FASTMC_ISA
