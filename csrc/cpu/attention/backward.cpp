// The backward pass of masked and variable-length attention. With P the weights before dropout and W those after it:
//
//   dV = W^T dO,   dP = dropout(dO V^T + dW),   dS = P * (dP - sum(P * dP)),   dK = scale * dS^T Q,   dQ = scale * dS K
//
// dS needs each query's whole softmax, so a tile makes two sweeps over its blocks of keys. The first recomputes each
// block's exponentials, relative to the block's own maxima, and its dP. The blocks' statistics are then merged. The
// second sweep computes dS and the three remaining products. FlashAttention instead takes sum(P * dP) from the saved
// output; summing it here needs no saved tensor, and makes dS cancel more exactly.
//
// A task owns the gradients of its keys and values, so nothing is added across threads in an unknown order.
#include "cpu/attention/masked_attention.h"
#include "cpu/entries.h"

namespace fastmc::FASTMC_ISA {
namespace {

// dK and dV for a task's kept keys.
struct KeyGrads {
  Matrix key, value;  // empty where not wanted
};

KeyGrads zero_key_grads(const AttentionTask& task, const MaskedAttention& grads, Scratch& scratch) {
  return {grads.key.present() ? zero_matrix(task.keys.count, task.problem.width, scratch) : Matrix{},
          grads.value.present() ? zero_matrix(task.keys.count, task.problem.value_width, scratch) : Matrix{}};
}

void write_key_grads(const AttentionTask& task, const MaskedAttention& grads, KeyGrads key_grads) {
  write({grads.key, task.sample, task.key_head}, task.keys.kept(), task.problem.width, key_grads.key);
  write({grads.value, task.sample, task.key_head}, task.keys.kept(), task.problem.value_width, key_grads.value);
  task.zero_padded_keys(grads.key, task.problem.width);
  task.zero_padded_keys(grads.value, task.problem.value_width);
}

// The backward pass of one tile of queries.
class TileBackward {
 public:
  TileBackward(const AttentionTask& task, const QueryTile& tile, const AttentionOutputs& grad_outputs,
               const MaskedAttention& grads, Scratch& scratch)
      : task_(task),
        problem_(task.problem),
        multiplier_(problem_.multiplier),
        tile_(tile),
        lanes_(tile.rows.count),
        weights_grad_(of_head(grad_outputs.weights)),
        mask_grad_(of_head(grads.attn_mask)),
        query_grad_(of_head(grads.query)),
        // The gradient of a mask is written a whole row at a time.
        block_size_(tile.keys.count > kMaxUnblockedKeys && !mask_grad_ ? kKeyBlock : tile.keys.count),
        block_count_(block_size_ < tile.keys.count ? ceil_div(tile.keys.count, block_size_) : 1),
        blocks_(scratch.allocate<Block>(block_count_)),
        query_(view_or_copy(of_head(problem_.call.query), tile.rows, problem_.width, scratch)),
        grad_output_(view_or_copy(of_head(grad_outputs.output), tile.rows, problem_.value_width, scratch)),
        right_query_(multiplier_.right(query_, lanes_, problem_.width, scratch)),
        right_grad_output_(multiplier_.right(grad_output_, lanes_, problem_.value_width, scratch)),
        weights_(new_matrix(tile.keys.count, lanes_, scratch)),
        score_grads_(new_matrix(tile.keys.count, lanes_, scratch)) {}

  void run(KeyGrads key_grads) {
    first_sweep();
    if (block_count_ > 1) return second_sweep(key_grads);
    Block& block = blocks_[0];
    for (int64_t lane = 0, v = 0; lane < lanes_; lane += kLanes, ++v) {
      block.factor[v] = softmax_scale(block.stats.row_sum[v]);
    }
    finish_block(0, block.mean, key_grads);
    multiplier_.multiply_into(query_grad_, tile_.rows, problem_.width, tile_.keys.count, transposed(score_grads_),
                              multiplier_.right_from(task_.right_key, tile_.keys.begin));
  }

 private:
  static constexpr int kVectors = SoftmaxStats::kVectors;

  struct Block {
    SoftmaxStats stats;
    MeanGradient mean[kVectors];  // sum(P * dP) under a softmax of this block alone
    Vec factor[kVectors];         // turns its exponentials into the weights of the whole softmax
  };

  Plane of_head(const View& tensor) const { return {tensor, task_.sample, tile_.head}; }
  // keys_of indexes the task's keys, and rows_of gives the same block's rows in `weights_` and `score_grads_`.
  KeyRange keys_of(int64_t block) const { return tile_.keys.block(block * block_size_, block_size_); }
  KeyRange rows_of(int64_t block) const { return {block * block_size_, keys_of(block).count}; }

  // Runs start_block on each block, while prefetching the next one's operands.
  void first_sweep() {
    Scratch scratch;
    const Matrix transposed_queries = multiplier_.right_transposed(query_, first_rows(lanes_), problem_.width, scratch);
    const Matrix transposed_grad_output =
        multiplier_.right_transposed(grad_output_, first_rows(lanes_), problem_.value_width, scratch);
    if (block_count_ == 1) return start_block(0, transposed_queries, transposed_grad_output);
    for (int64_t b = 0; b < block_count_; ++b) {
      Prefetcher prefetcher;
      prefetch_block(prefetcher, task_.value, keys_of(b));
      prefetch_block(prefetcher, score_grads_, rows_of(b));
      prefetch_block(prefetcher, task_.key, keys_of(b + 1));
      prefetch_block(prefetcher, weights_, rows_of(b + 1));
      start_block(b, transposed_queries, transposed_grad_output);
    }
  }

  // Computes one block's exponentials, dP and statistics. The queries and their outputs' gradients come transposed.
  void start_block(int64_t b, Matrix transposed_queries, Matrix transposed_grad_output) {
    const KeyRange keys = keys_of(b);
    const Matrix weights = weights_.from_row(rows_of(b).begin), grads = score_grads_.from_row(rows_of(b).begin);
    Block& block = blocks_[b];
    block.stats = task_.compute_exponentials(tile_, keys, transposed_queries, weights);
    Scratch scratch;
    const Matrix returned_grad =
        weights_grad_ ? read_tile(weights_grad_, tile_.rows, task_.visibility.positions(keys), scratch) : Matrix{};
    multiplier_.multiply({keys.count, lanes_, problem_.value_width}, task_.left_value.from_row(keys.begin),
                         transposed_grad_output, grads, returned_grad);
    task_.apply_dropout(tile_, keys, grads);
    for (int64_t lane = 0, v = 0; lane < lanes_; lane += kLanes, ++v) {
      block.mean[v] = mean_gradient_columns(weights.from_column(lane), grads.from_column(lane), keys.count,
                                            softmax_scale(block.stats.row_sum[v]));
    }
  }

  // Merges the blocks' statistics for the `v`th vector of queries. It sets that vector's `factor` in every block, and
  // returns its mean gradient over all the keys.
  MeanGradient merge_blocks(int64_t v) {
    Vec row_max = splat(-kInfinity);
    for (int64_t b = 0; b < block_count_; ++b) row_max = max(blocks_[b].stats.row_max[v], row_max);
    const Vec normaliser = softmax_scale(cascade_sum(block_count_, 1, [&](int64_t b) {
      blocks_[b].factor[v] = exp(blocks_[b].stats.row_max[v] - softmax_shift(row_max));
      return blocks_[b].factor[v] * blocks_[b].stats.row_sum[v];
    }));
    for (int64_t b = 0; b < block_count_; ++b) blocks_[b].factor[v] *= normaliser;
    const auto mean_minus = [&](Vec base) {
      return cascade_sum(block_count_, 1, [&](int64_t b) {
        const Block& block = blocks_[b];
        return block.factor[v] * block.stats.row_sum[v] * (block.mean[v].rounded - base + block.mean[v].residual);
      });
    };
    const Vec rounded = mean_minus(Vec{});
    return {rounded, mean_minus(rounded)};
  }

  // Merges the blocks, and then runs finish_block on each and accumulates dQ.
  void second_sweep(KeyGrads key_grads) {
    MeanGradient mean[kVectors];
    for (int64_t v = 0; v * kLanes < lanes_; ++v) mean[v] = merge_blocks(v);
    Scratch scratch;
    const Matrix query_grad = zero_matrix(lanes_, problem_.width, scratch);
    for (int64_t b = block_count_ - 1; b >= 0; --b) {  // the last blocks are the ones still in the cache
      const KeyRange keys = keys_of(b);
      Prefetcher prefetcher;
      prefetch_block(prefetcher, key_grads.key, keys);
      prefetch_block(prefetcher, task_.key, keys);
      if (b > 0) {
        prefetch_block(prefetcher, weights_, rows_of(b - 1));
        prefetch_block(prefetcher, score_grads_, rows_of(b - 1));
        prefetch_block(prefetcher, key_grads.value, keys_of(b - 1));
      }
      finish_block(b, mean, key_grads);
      if (!query_grad_) continue;
      add_product({lanes_, problem_.width, keys.count}, transposed(score_grads_.from_row(rows_of(b).begin)),
                  multiplier_.right_from(task_.right_key, keys.begin), query_grad);
    }
    write(query_grad_, tile_.rows, problem_.width, query_grad);
  }

  // Turns the block's exponentials into W and its dP into scale * dS, and adds its share to dV and dK.
  void finish_block(int64_t b, const MeanGradient* mean, KeyGrads key_grads) const {
    const KeyRange keys = keys_of(b);
    const Matrix weights = weights_.from_row(rows_of(b).begin), grads = score_grads_.from_row(rows_of(b).begin);
    // The mask's gradient is dS without the scale, so in that case the scale is applied afterwards.
    const float scale = mask_grad_ ? 1 : float(problem_.call.scale);
    for (int64_t lane = 0, v = 0; lane < lanes_; lane += kLanes, ++v) {
      const Vec factor = blocks_[b].factor[v];
      const MeanGradient lane_mean = mean[v];
      for (int64_t k = 0; k < keys.count; ++k) {
        const Vec weight = load(weights[k] + lane) * factor;
        store(weights[k] + lane, weight);
        store(grads[k] + lane, weight * lane_mean.subtracted_from(load(grads[k] + lane)) * scale);
      }
    }
    if (mask_grad_) {
      write_tile(mask_grad_, tile_.rows, task_.visibility.positions(keys), problem_.key_length, grads);
      multiply(grads, float(problem_.call.scale), keys.count, lanes_);
    }
    if (key_grads.value.data) {
      task_.apply_dropout(tile_, keys, weights);
      add_product({keys.count, problem_.value_width, lanes_}, weights, right_grad_output_,
                  key_grads.value.from_row(keys.begin));
    }
    if (key_grads.key.data) {
      add_product({keys.count, problem_.width, lanes_}, grads, right_query_, key_grads.key.from_row(keys.begin));
    }
  }

  // sums += left * right, where only `right` is a factor already.
  void add_product(const GemmShape& shape, LeftOperand left, Matrix right, Matrix sums) const {
    Scratch scratch;
    multiplier_.multiply(shape, multiplier_.left(left, shape.rows, shape.depth, scratch), right, sums, sums);
  }

  const AttentionTask& task_;
  const AttentionProblem& problem_;
  const Multiplier& multiplier_;
  const QueryTile tile_;
  const int64_t lanes_;
  const Plane weights_grad_, mask_grad_, query_grad_;
  const int64_t block_size_, block_count_;
  Block* const blocks_;
  const Matrix query_, grad_output_;              // [queries, width], [queries, value_width]
  const Matrix right_query_, right_grad_output_;  // the same two, as right factors
  const Matrix weights_, score_grads_;            // [keys, queries]
};

void attend_backward(const AttentionProblem& problem, const AttentionOutputs& grad_outputs,
                     const MaskedAttention& grads) {
  if (problem.has_single_keys()) return attend_single_key_backward(problem, grad_outputs, grads);
  const MaskedAttention& call = problem.call;
  Scratch shared_scratch;
  // Tasks that split a key head leave their sums here, to be added in order afterwards.
  KeyGrads* partial = problem.splits > 1 ? shared_scratch.allocate<KeyGrads>(problem.task_count()) : nullptr;
  for (int64_t i = 0; partial && i < problem.task_count(); ++i) {
    partial[i] = zero_key_grads({problem, i}, grads, shared_scratch);
  }

  const auto run_task = [&](int64_t index, Scratch& scratch) {
    AttentionTask task(problem, index);
    Prefetcher prefetcher;
    task.prefetch_first_rows(prefetcher, {&grads.query}, {&grads.key, &grads.value});
    if (index + 1 < problem.task_count()) {
      AttentionTask(problem, index + 1)
          .prefetch_first_rows(prefetcher, {&call.query, &grad_outputs.output}, {&call.key, &call.value});
    }
    task.load_keys(true, scratch);
    const KeyGrads key_grads = partial ? partial[index] : zero_key_grads(task, grads, scratch);
    task.for_each_tile([&](const QueryTile& tile) {
      Scratch tile_scratch;
      TileBackward(task, tile, grad_outputs, grads, tile_scratch).run(key_grads);
    });
    prefetcher.fetch_all();
    task.zero_padded_queries(grads.query, problem.width);
    task.zero_padded_queries(grads.attn_mask, problem.key_length);
    if (!partial) write_key_grads(task, grads, key_grads);
  };
  parallel(problem.task_count(), problem.workers, run_task, problem.is_uneven);
  if (!partial) return;
  parallel(problem.batch * problem.key_heads, problem.workers, [&](int64_t index, Scratch&) {
    const AttentionTask task(problem, index * problem.splits);
    const KeyGrads* key_grads = partial + index * problem.splits;
    for (int64_t i = 1; i < problem.splits; ++i) {
      if (key_grads->key.data) add(key_grads->key, key_grads[i].key, task.keys.count, problem.width);
      if (key_grads->value.data) add(key_grads->value, key_grads[i].value, task.keys.count, problem.value_width);
    }
    write_key_grads(task, grads, *key_grads);
  });
}

}  // namespace

template <>
void backward(const MaskedAttention& call, const Tensors&, const Tensors& grad_list, const MaskedAttention& grads) {
  Scratch shared_scratch;
  attend_backward(AttentionProblem(call, shared_scratch), AttentionOutputs(grad_list), grads);
}

template <>
void backward(const VarlenAttn& call, const Tensors&, const Tensors& grad_list, const VarlenAttn& grads) {
  Scratch shared_scratch;
  const MaskedAttention as_masked = as_one_sample(call);
  attend_backward(AttentionProblem(call, as_masked, shared_scratch), as_one_sample(AttentionOutputs(grad_list)),
                  as_one_sample(grads));
}

}  // namespace fastmc::FASTMC_ISA
