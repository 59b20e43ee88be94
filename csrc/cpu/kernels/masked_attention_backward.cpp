// With P the weights before dropout and W those after:
//   dV = W^T dO,  dS = softmax'(P, dropout(dO V^T + dW)),  dK = scale * dS^T Q,  dQ = scale * dS K
//
// dS needs each query's whole softmax, so a strip takes two rounds over its blocks of keys. The first gives each block
// its own softmax and its dP. The second weighs the blocks against each other and takes the three other products.
//
// A task owns its keys' gradients, so nothing is added across threads in an unknown order.
#include "cpu/kernels/entries.h"
#include "cpu/kernels/masked_attention.h"

namespace fastmc::FASTMC_ISA {
namespace {

struct KeyGrads {
  Matrix key, value;  // empty where not wanted
};

KeyGrads zero_key_grads(const AttentionTask& task, const MaskedAttention& grads, Scratch& scratch) {
  return {grads.key.present() ? zero_matrix(task.keys.count, task.plan.width, scratch) : Matrix{},
          grads.value.present() ? zero_matrix(task.keys.count, task.plan.value_width, scratch) : Matrix{}};
}

void write_key_grads(const AttentionTask& task, const MaskedAttention& grads, KeyGrads sums) {
  write({grads.key, task.sample, task.key_head}, task.keys.kept(), task.plan.width, sums.key);
  write({grads.value, task.sample, task.key_head}, task.keys.kept(), task.plan.value_width, sums.value);
  task.zero_padded_keys(grads.key, task.plan.width);
  task.zero_padded_keys(grads.value, task.plan.value_width);
}

// The backward pass of one strip.
class StripBackward {
 public:
  StripBackward(const AttentionTask& task, const Strip& strip, const AttentionOutputs& grad_outputs,
                const MaskedAttention& grads, Scratch& scratch)
      : task_(task),
        plan_(task.plan),
        strip_(strip),
        lanes_(strip.rows.count),
        weights_grad_(of_head(grad_outputs.weights)),
        mask_grad_(of_head(grads.attn_mask)),
        query_grad_(of_head(grads.query)),
        // The gradient of a mask is written a whole row at a time.
        block_size_(strip.keys.count > kLongStrip && !mask_grad_ ? kKeyBlock : strip.keys.count),
        block_count_(block_size_ < strip.keys.count ? ceil_div(strip.keys.count, block_size_) : 1),
        blocks_(scratch.take<Block>(block_count_)),
        query_(borrow(of_head(plan_.call.query), strip.rows, plan_.width, scratch)),
        output_grad_(borrow(of_head(grad_outputs.output), strip.rows, plan_.value_width, scratch)),
        weights_(new_matrix(strip.keys.count, lanes_, scratch)),
        score_grads_(new_matrix(strip.keys.count, lanes_, scratch)) {}

  void run(KeyGrads sums) {
    take_blocks_apart();
    if (block_count_ > 1) return finish_in_blocks(sums);
    Block& only = blocks_[0];
    for (int64_t lane = 0, v = 0; lane < lanes_; lane += kLanes, ++v) only.factor[v] = softmax_scale(only.terms.sum[v]);
    finish_block(0, only.mean, sums);
    gemm_into(query_grad_, strip_.rows, plan_.width, strip_.keys.count, transposed(score_grads_),
              task_.key.from_row(strip_.keys.begin));
  }

 private:
  static constexpr int kVectors = SoftmaxTerms::kVectors;

  struct Block {
    SoftmaxTerms terms;
    MeanGradient mean[kVectors];  // under the block's own softmax
    Vec factor[kVectors];         // turns its exponentials into the weights of the whole softmax
  };

  Plane of_head(const View& tensor) const { return {tensor, task_.sample, strip_.head}; }
  KeyRange keys_of(int64_t block) const { return strip_.keys.block(block * block_size_, block_size_); }
  KeyRange rows_of(int64_t block) const { return {block * block_size_, keys_of(block).count}; }

  void take_blocks_apart() {
    Scratch scratch;
    const Matrix queries = new_matrix(plan_.width, lanes_, scratch);
    const Matrix output_grads = new_matrix(plan_.value_width, lanes_, scratch);
    read_transposed(query_, first_rows(lanes_), plan_.width, queries);
    read_transposed(output_grad_, first_rows(lanes_), plan_.value_width, output_grads);
    if (block_count_ == 1) return start_block(0, queries, output_grads);
    for (int64_t b = 0; b < block_count_; ++b) {
      Lookahead ahead;
      expect_rows(ahead, task_.value, keys_of(b));
      expect_rows(ahead, score_grads_, rows_of(b));
      expect_rows(ahead, task_.key, keys_of(b + 1));
      expect_rows(ahead, weights_, rows_of(b + 1));
      start_block(b, queries, output_grads);
    }
  }

  // The block's exponentials and dP, from the queries and their outputs' gradients, both transposed.
  void start_block(int64_t b, Matrix queries, Matrix output_grads) {
    const KeyRange keys = keys_of(b);
    const Matrix weights = weights_.from_row(rows_of(b).begin), grads = score_grads_.from_row(rows_of(b).begin);
    Block& block = blocks_[b];
    block.terms = task_.exponentials(strip_, keys, queries, weights);
    Scratch scratch;
    const Matrix direct =
        weights_grad_ ? read_strip(weights_grad_, strip_.rows, task_.visibility.positions(keys), scratch) : Matrix{};
    gemm({keys.count, lanes_, plan_.value_width}, task_.value.from_row(keys.begin), output_grads, grads, direct);
    task_.apply_dropout(strip_, keys, grads);
    for (int64_t lane = 0, v = 0; lane < lanes_; lane += kLanes, ++v) {
      block.mean[v] =
          mean_down(weights.from_column(lane), grads.from_column(lane), keys.count, softmax_scale(block.terms.sum[v]));
    }
  }

  // Sets one vector's factor in every block, and returns its mean gradient over all the keys.
  MeanGradient merge_blocks(int64_t v) {
    Vec row_max = splat(-kInfinity);
    for (int64_t b = 0; b < block_count_; ++b) row_max = max(blocks_[b].terms.row_max[v], row_max);
    const Vec normaliser = softmax_scale(sum_in_runs(block_count_, 1, [&](int64_t b) {
      blocks_[b].factor[v] = exp(blocks_[b].terms.row_max[v] - softmax_shift(row_max));
      return blocks_[b].factor[v] * blocks_[b].terms.sum[v];
    }));
    for (int64_t b = 0; b < block_count_; ++b) blocks_[b].factor[v] *= normaliser;
    const auto mean_beyond = [&](Vec base) {
      return sum_in_runs(block_count_, 1, [&](int64_t b) {
        const Block& block = blocks_[b];
        return block.factor[v] * block.terms.sum[v] * (block.mean[v].rounded - base + block.mean[v].rest);
      });
    };
    const Vec rounded = mean_beyond(Vec{});
    return {rounded, mean_beyond(rounded)};
  }

  void finish_in_blocks(KeyGrads sums) {
    MeanGradient mean[kVectors];
    for (int64_t v = 0; v * kLanes < lanes_; ++v) mean[v] = merge_blocks(v);
    Scratch scratch;
    const Matrix query_grad = zero_matrix(lanes_, plan_.width, scratch);
    for (int64_t b = block_count_ - 1; b >= 0; --b) {  // the last blocks are the ones still in the cache
      const KeyRange keys = keys_of(b);
      Lookahead ahead;
      expect_rows(ahead, sums.key, keys);
      expect_rows(ahead, task_.key, keys);
      if (b > 0) {
        expect_rows(ahead, weights_, rows_of(b - 1));
        expect_rows(ahead, score_grads_, rows_of(b - 1));
        expect_rows(ahead, sums.value, keys_of(b - 1));
      }
      finish_block(b, mean, sums);
      if (!query_grad_) continue;
      gemm({lanes_, plan_.width, keys.count}, transposed(score_grads_.from_row(rows_of(b).begin)),
           task_.key.from_row(keys.begin), query_grad, query_grad);
    }
    write(query_grad_, strip_.rows, plan_.width, query_grad);
  }

  // Turns the block's exponentials into W and its dP into scale * dS, and adds its share to dV and dK.
  void finish_block(int64_t b, const MeanGradient* mean, KeyGrads sums) const {
    const KeyRange keys = keys_of(b);
    const Matrix weights = weights_.from_row(rows_of(b).begin), grads = score_grads_.from_row(rows_of(b).begin);
    const float scale = mask_grad_ ? 1 : float(plan_.call.scale);
    for (int64_t lane = 0, v = 0; lane < lanes_; lane += kLanes, ++v) {
      const Vec factor = blocks_[b].factor[v];
      const MeanGradient own_mean = mean[v];
      for (int64_t k = 0; k < keys.count; ++k) {
        const Vec weight = load(weights[k] + lane) * factor;
        store(weights[k] + lane, weight);
        store(grads[k] + lane, weight * own_mean.subtracted_from(load(grads[k] + lane)) * scale);
      }
    }
    if (mask_grad_) {
      write_strip(mask_grad_, strip_.rows, task_.visibility.positions(keys), plan_.key_length, grads);
      multiply(grads, float(plan_.call.scale), keys.count, lanes_);
    }
    if (sums.value.data) {
      task_.apply_dropout(strip_, keys, weights);
      const Matrix value_grad = sums.value.from_row(keys.begin);
      gemm({keys.count, plan_.value_width, lanes_}, weights, output_grad_, value_grad, value_grad);
    }
    if (sums.key.data) {
      const Matrix key_grad = sums.key.from_row(keys.begin);
      gemm({keys.count, plan_.width, lanes_}, grads, query_, key_grad, key_grad);
    }
  }

  const AttentionTask& task_;
  const AttentionPlan& plan_;
  const Strip strip_;
  const int64_t lanes_;
  const Plane weights_grad_, mask_grad_, query_grad_;
  const int64_t block_size_, block_count_;
  Block* const blocks_;
  const Matrix query_, output_grad_;    // [queries, width], [queries, value_width]
  const Matrix weights_, score_grads_;  // [keys, queries]
};

void attend_backward(const AttentionPlan& plan, const AttentionOutputs& grad_outputs, const MaskedAttention& grads) {
  if (plan.has_single_keys()) return attend_single_key_backward(plan, grad_outputs, grads);
  const MaskedAttention& call = plan.call;
  Scratch shared;
  // Tasks that split a key head leave their sums here, to be added in order afterwards.
  KeyGrads* partial = plan.splits > 1 ? shared.take<KeyGrads>(plan.task_count()) : nullptr;
  for (int64_t i = 0; partial && i < plan.task_count(); ++i) partial[i] = zero_key_grads({plan, i}, grads, shared);

  const auto run_task = [&](int64_t index, Scratch& scratch) {
    AttentionTask task(plan, index);
    Lookahead ahead;
    task.expect(ahead, {&grads.query}, {&grads.key, &grads.value});
    if (index + 1 < plan.task_count())
      AttentionTask(plan, index + 1).expect(ahead, {&call.query, &grad_outputs.output}, {&call.key, &call.value});
    task.load_keys(scratch);
    const KeyGrads sums = partial ? partial[index] : zero_key_grads(task, grads, scratch);
    task.for_each_strip([&](const Strip& strip) {
      Scratch own;
      StripBackward(task, strip, grad_outputs, grads, own).run(sums);
    });
    ahead.finish();
    task.zero_padded_queries(grads.query, plan.width);
    task.zero_padded_queries(grads.attn_mask, plan.key_length);
    if (!partial) write_key_grads(task, grads, sums);
  };
  parallel(plan.task_count(), plan.workers, run_task, plan.is_uneven);
  if (!partial) return;
  parallel(plan.batch * plan.key_heads, plan.workers, [&](int64_t index, Scratch&) {
    const AttentionTask task(plan, index * plan.splits);
    const KeyGrads* sums = partial + index * plan.splits;
    for (int64_t i = 1; i < plan.splits; ++i) {
      if (sums->key.data) add(sums->key, sums[i].key, task.keys.count, plan.width);
      if (sums->value.data) add(sums->value, sums[i].value, task.keys.count, plan.value_width);
    }
    write_key_grads(task, grads, *sums);
  });
}

}  // namespace

template <>
void backward(const MaskedAttention& call, const Tensors&, const Tensors& grad_list, const MaskedAttention& grads) {
  Scratch shared;
  attend_backward(AttentionPlan(call, shared), AttentionOutputs(grad_list), grads);
}

template <>
void backward(const VarlenAttn& call, const Tensors&, const Tensors& grad_list, const VarlenAttn& grads) {
  Scratch shared;
  const MaskedAttention whole = as_one_sample(call);
  attend_backward(AttentionPlan(call, whole, shared), as_one_sample(AttentionOutputs(grad_list)), as_one_sample(grads));
}

}  // namespace fastmc::FASTMC_ISA
