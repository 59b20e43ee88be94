// The forward pass for a few queries, as in decoding one token. The keys lie across the lanes, since there are too few
// queries to fill them, and the keys and values are read once, in place where their layout allows.
//
// A task takes several key heads of one sample, and finishes each stage (scores, softmax, output) for all of them
// before the next. One head's stage is a short chain of dependent instructions, so running several lets the processor
// overlap them.
#include <algorithm>

#include "cpu/attention/masked_attention.h"
#include "cpu/matmul/dot_rows.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr int64_t kKeysAtOnce = 64;

// Applies attn_mask to one query's scores for the given kept keys.
void apply_row_mask(const Plane& attn_mask, int64_t query, Positions keys, float* scores) {
  if (keys.count == 0) return;
  Scratch scratch;
  const int64_t begin = keys[0], span = keys[keys.count - 1] + 1 - begin;
  float* mask = gather(attn_mask.from_column(begin), {nullptr, query, 1}, span, scratch).data;
  for (int64_t k = 0; keys.index && k < keys.count; ++k) mask[k] = mask[keys[k] - begin];
  apply_mask(scores, 1, mask, attn_mask.dtype, keys.count);
}

void decode_heads(const AttentionProblem& problem, int64_t sample, Positions key_heads, const View& output,
                  Scratch& scratch) {
  const MaskedAttention& call = problem.call;
  const Visibility visibility(problem, sample);
  const Positions queries = problem.queries[sample].kept(), padded = problem.queries[sample].padded();
  const KeyRange visible = queries.count ? visibility.seen_by_any(queries) : KeyRange{0, 0};
  const Positions keys = visibility.positions(visible);
  const int64_t first_head = key_heads.first * problem.group_size, heads = key_heads.count * problem.group_size;
  const int64_t rows = heads * queries.count, group_rows = problem.group_size * queries.count;  // by head, then query
  const Matrix query = new_matrix(rows, problem.width, scratch), weights = new_matrix(rows, keys.count, scratch);
  const Matrix result = zero_matrix(rows, problem.value_width, scratch);

  for (int64_t h = 0; h < heads; ++h) {
    const Plane source(call.query, sample, first_head + h);
    for (int64_t i = 0; i < queries.count; ++i) read(source, queries[i], problem.width, query[h * queries.count + i]);
  }
  // The heads of one key may be adjacent in memory, so every head takes a block of keys before any takes the next.
  const auto for_each_block = [&](auto visit) {
    for (int64_t first = 0; first < keys.count; first += kKeysAtOnce) {
      for (int64_t k = 0; k < key_heads.count; ++k)
        visit(key_heads[k], k * group_rows, first, keys.slice(first, kKeysAtOnce));
    }
  };
  for_each_block([&](int64_t head, int64_t row, int64_t first, Positions block) {
    dot_rows({group_rows, block.count, problem.width}, query.from_row(row), {call.key, sample, head}, block,
             weights.from_row(row).from_column(first));
  });
  multiply(weights, float(call.scale), rows, keys.count);
  for (int64_t i = 0; i < queries.count; ++i) {
    const KeyRange seen = visibility.between(queries[i], queries[i]);
    const int64_t before_window = smaller(seen.begin - visible.begin, keys.count), count = before_window + seen.count;
    for (int64_t h = 0; h < heads; ++h) {
      float* scores = weights[h * queries.count + i];
      if (call.attn_mask.present()) {
        apply_row_mask({call.attn_mask, sample, first_head + h}, queries[i], keys.slice(0, count), scores);
      }
      std::fill_n(scores, before_window, -kInfinity);
      softmax_row(scores, count, keys.count);
    }
  }
  for_each_block([&](int64_t head, int64_t row, int64_t first, Positions block) {
    add_weighted_rows({group_rows, problem.value_width, block.count}, weights.from_row(row).from_column(first),
                      {call.value, sample, head}, block, result.from_row(row));
  });
  for (int64_t h = 0; h < heads; ++h) {
    const Plane target(output, sample, first_head + h);
    for (int64_t i = 0; i < queries.count; ++i) {
      write(target, queries[i], problem.value_width, result[h * queries.count + i]);
    }
    if (padded.count) write_zeros(target, padded, problem.value_width);
  }
}

}  // namespace

void decode(const AttentionProblem& problem, const View& output) {
  // A task takes up to 8 key heads, or fewer if the threads would otherwise lack tasks.
  const int64_t heads_per_task = std::clamp<int64_t>(problem.batch * problem.key_heads / (4 * problem.workers), 1, 8);
  const int64_t tasks_per_sample = ceil_div(problem.key_heads, heads_per_task);
  const auto run_task = [&](int64_t index, Scratch& scratch) {
    decode_heads(problem, index / tasks_per_sample,
                 first_rows(problem.key_heads).slice(index % tasks_per_sample * heads_per_task, heads_per_task), output,
                 scratch);
  };
  parallel(problem.batch * tasks_per_sample, problem.workers, run_task, problem.is_uneven);
}

}  // namespace fastmc::FASTMC_ISA
