// The forward steps in reverse, for one sample to a task. The outputs' gradient is read once.
#include <algorithm>

#include "cpu/kernels/bi_attention.h"
#include "cpu/kernels/dot_rows.h"
#include "cpu/kernels/entries.h"

namespace fastmc::FASTMC_ISA {
namespace {

class Backward {
 public:
  Backward(const BiAttentionSample& sample, Lookahead& ahead, Scratch& scratch)
      : sample_(sample),
        ahead_(ahead),
        width_(sample.width),
        context_(new_matrix(sample.rows.count, width_, scratch)),
        query_(zero_matrix(sample.columns, width_, scratch)),
        summary_(zero_matrix(sample.summaries, width_, scratch)),
        scores_(new_matrix(sample.columns, sample.rows.count, scratch)) {}

  // From the outputs to the weights, the query's values and the summary, for one block of rows.
  void through_outputs(int64_t first, const BiAttentionOutputs& grad_outputs) {
    const BiAttentionSample& sample = sample_;
    const bool concat = sample.plan.call.concat;
    const Positions rows = sample.rows.slice(first, sample.kBlockRows);
    Scratch scratch;
    const Matrix c2q_grad = new_matrix(rows.count, width_, scratch), q2c_grad = new_matrix(rows.count, width_, scratch);
    if (concat) {
      split_concatenation(first, rows, {grad_outputs.concatenated, sample.index}, c2q_grad, q2c_grad);
    } else {
      read({grad_outputs.c2q, sample.index}, rows, width_, c2q_grad);
      read({grad_outputs.q2c, sample.index}, rows, width_, q2c_grad);
      read(Plane(), rows, width_, context_.from_row(first));
    }

    const Plane returned_weights_grad(grad_outputs.weights, sample.index);
    const Matrix direct =
        returned_weights_grad ? read_strip(returned_weights_grad, rows, sample.query_order.kept(), scratch) : Matrix{};
    const Matrix weights = sample.weights.from_column(first), weights_grad = scores_.from_column(first);
    const Shape to_weights{sample.columns, rows.count, width_}, to_values{sample.columns, width_, rows.count};
    gemm_by_rows(to_weights, sample.query, c2q_grad, weights_grad, direct);
    gemm(to_values, weights, c2q_grad, query_, query_);
    if (sample.coattention) {
      gemm_by_rows(to_weights, sample.summary, q2c_grad, weights_grad, weights_grad);
      gemm(to_values, weights, q2c_grad, summary_, summary_);
    } else {
      add_column_sums(q2c_grad, rows.count, width_, summary_.data);
    }
    softmax_down_backward(weights, weights_grad, sample.columns, rows.count);
  }

  // From the summary to the scores.
  void through_summary() {
    const BiAttentionSample& sample = sample_;
    const int64_t kept = sample.context_order.count;
    Scratch scratch;
    const Matrix pool_weights_grad = new_matrix(sample.summaries, kept, scratch);
    const Shape shape{sample.summaries, kept, width_};
    sample.coattention ? gemm_by_rows(shape, summary_, sample.context, pool_weights_grad)
                       : dot_rows(shape, summary_, sample.context, first_rows(kept), pool_weights_grad);
    for (int64_t k = 0; k < sample.summaries; ++k)
      softmax_along_backward(sample.pool_weights[k], pool_weights_grad[k], kept, kept);
    if (sample.coattention) return add(scores_, pool_weights_grad, sample.columns, kept);
    for (int64_t j = 0; j < sample.columns; ++j) {
      for (int64_t lane = 0; lane < kept; lane += kLanes) {
        add_to(scores_[j] + lane, sample.best[lane / kLanes] == int32_t(j) ? load(pool_weights_grad[0] + lane) : Vec{});
      }
    }
  }

  void write_context(const BiAttention& grads) const {
    const BiAttentionSample& sample = sample_;
    const bool separate = sample.plan.call.score_context.present();
    const Plane scored(separate ? grads.score_context : grads.context, sample.index);
    for (int64_t first = 0; first < sample.rows.count; first += sample.kBlockRows) {
      const Matrix values = context_.from_row(first);
      const int64_t kept = std::clamp<int64_t>(sample.context_order.count - first, 0, sample.kBlockRows);
      gemm({kept, width_, sample.summaries}, transposed(sample.pool_weights.from_column(first)), summary_, values,
           values);
      gemm_into(scored, sample.rows.slice(first, sample.kBlockRows), width_, sample.columns,
                transposed(scores_.from_column(first)), sample.score_query.folded, separate ? Matrix{} : values);
    }
    if (separate) write({grads.context, sample.index}, sample.rows, width_, context_);
    sample.zero_skipped(grads.context, width_);
    sample.zero_skipped(grads.score_context, width_);
  }

  // Also records the sample's share of the weight's gradient.
  void write_query(const BiAttention& grads) const {
    const BiAttentionSample& sample = sample_;
    Scratch scratch;
    const Matrix scored = new_matrix(sample.columns, width_, scratch);
    float* term_grad = new_matrix(1, sample.columns, scratch).data;
    gemm_exact({sample.columns, width_, sample.rows.count}, scores_, sample.score_context, scored);
    for (int64_t j = 0; j < sample.columns; ++j) term_grad[j] = sum_along(scores_[j], sample.rows.count);
    sample.score_query.backward(sample.index, scored, term_grad);
    if (!sample.plan.call.score_query.present()) add(query_, scored, sample.columns, width_);
    write_kept({grads.query, sample.index}, sample.query_order, width_, query_);
    write_kept({grads.score_query, sample.index}, sample.query_order, width_, scored);
  }

 private:
  // From the gradient of [c; c2q; c * c2q; c * q2c] to those of c, c2q and q2c.
  void split_concatenation(int64_t first, Positions rows, Plane grad_outputs, Matrix c2q_grad, Matrix q2c_grad) {
    const int64_t width = width_;
    Scratch scratch;
    const Matrix c2q = new_matrix(rows.count, width, scratch);
    Matrix q2c = new_matrix(rows.count, width, scratch);
    sample_.attend(first, rows.count, c2q, q2c);
    float* copy = new_matrix(1, 4 * width, scratch).data;
    for (int64_t r = 0; r < rows.count; ++r) {
      if (!grad_outputs.has_float_rows()) read(grad_outputs, rows[r], 4 * width, copy);
      const float* parts =
          grad_outputs.has_float_rows() ? reinterpret_cast<const float*>(grad_outputs.row(rows[r])) : copy;
      ahead_.reach((first + r + kRowsAhead) * 4 * width * grad_outputs.column_bytes);
      const float *context = sample_.context[first + r], *forth = c2q[r], *back = q2c[r];
      float *to_context = context_[first + r], *to_forth = c2q_grad[r], *to_back = q2c_grad[r];
      const auto split = [=](int64_t i, auto... count) __attribute__((always_inline)) {
        const Vec value = load(context + i, count...), third = load(parts + 2 * width + i, count...);
        const Vec fourth = load(parts + 3 * width + i, count...);
        store(to_context + i, load(parts + i, count...) + third * load(forth + i) + fourth * load(back + i));
        store(to_forth + i, load(parts + width + i, count...) + third * value);
        store(to_back + i, fourth * value);
      };
      int64_t i = 0;
      for (; i + kLanes <= width; i += kLanes) split(i);
      if (i < width) split(i, width - i);
    }
  }

  static constexpr int64_t kRowsAhead = 4;

  const BiAttentionSample& sample_;
  Lookahead& ahead_;  // starts with the outputs' gradient
  const int64_t width_;
  // Gradients, shaped as the sample's members. The first two count the uses as values alone.
  const Matrix context_, query_, summary_, scores_;
};

}  // namespace

template <>
void backward(const BiAttention& call, const Tensors&, const Tensors& grad_list, const BiAttention& grads) {
  const BiAttentionOutputs grad_outputs(call, grad_list);
  const View& first_read = call.concat ? grad_outputs.concatenated : grad_outputs.c2q;
  Scratch shared;
  BiAttentionPlan plan(call, shared);
  plan.weight.start_gradient(plan.batch, shared);
  parallel(plan.batch, plan.workers, [&](int64_t b, Scratch& scratch) {
    const Positions rows = plan.rows(b);
    Lookahead ahead;
    ahead.add({first_read, b}, rows, first_read.size[2]);
    ahead.add({grads.context, b}, rows, plan.width);
    if (b + 1 < plan.batch) ahead.add({call.context, b + 1}, plan.rows(b + 1), plan.width);
    const BiAttentionSample sample(plan, b, scratch);
    Backward pass(sample, ahead, scratch);
    for (int64_t first = 0; first < sample.rows.count; first += sample.kBlockRows)
      pass.through_outputs(first, grad_outputs);
    pass.through_summary();
    pass.write_context(grads);
    pass.write_query(grads);
  });
  plan.weight.write_gradient(plan.batch, grads.weight, Plane());
}

}  // namespace fastmc::FASTMC_ISA
