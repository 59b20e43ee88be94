// The forward steps in reverse, for one sample to a task. The outputs' gradient is read once, unless the sample
// is taken in chunks: then a first round over them finds the summary's gradient, which each of them needs.
#include <algorithm>

#include "cpu/kernels/bi_attention.h"
#include "cpu/kernels/dot_rows.h"
#include "cpu/kernels/entries.h"

namespace fastmc::FASTMC_ISA {
namespace {

class Backward {
 public:
  Backward(BiAttentionSample& sample, Lookahead& ahead, Scratch& scratch)
      : sample_(sample),
        chunk_(sample.chunk),
        ahead_(ahead),
        width_(sample.width),
        context_(new_matrix(sample.chunk_rows, width_, scratch)),
        query_(zero_matrix(sample.columns, width_, scratch)),
        summary_(zero_matrix(sample.summaries, width_, scratch)),
        scores_(new_matrix(sample.columns, sample.chunk_rows, scratch)),
        folded_(new_matrix(sample.columns, width_, scratch)),
        terms_(zero_matrix(1, sample.columns, scratch).data) {}

  void run(const BiAttentionOutputs& grad_outputs, const BiAttention& grads) {
    Scratch scratch;
    if (!sample_.is_one_chunk()) {
      gather_summary_grad(grad_outputs);
      find_pool_means(scratch);
    }
    bool is_first = true;
    sample_.for_each_chunk([&] {
      for (int64_t first = 0; first < chunk_.rows.count; first += sample_.kBlockRows)
        through_outputs(first, grad_outputs);
      through_summary();
      write_context(grads);
      through_scores(std::exchange(is_first, false));
    });
    sample_.zero_skipped(grads.context, width_);
    sample_.zero_skipped(grads.score_context, width_);
    write_query(grads);
  }

 private:
  void gather_summary_grad(const BiAttentionOutputs& grad_outputs) {
    const bool concat = sample_.plan.call.concat;
    const Plane source = concat ? Plane(grad_outputs.concatenated, sample_.index).from_column(3 * width_)
                                : Plane(grad_outputs.q2c, sample_.index);
    const auto add_rows = [&](Positions all, Matrix context) {
      for (int64_t first = 0; first < all.count; first += kStripWidth) {
        Scratch scratch;
        const Positions rows = all.slice(first, kStripWidth);
        const Matrix q2c_grad = gather(source, rows, width_, scratch);
        const Matrix values = gather(context.from_row(first), first_rows(concat ? rows.count : 0), width_, scratch);
        for (int64_t r = 0; concat && r < rows.count; ++r) {
          for (int64_t i = 0; i < width_; i += kLanes)
            store(q2c_grad[r] + i, load(q2c_grad[r] + i) * load(values[r] + i));
        }
        add_to_summary(first, rows.count, q2c_grad);
      }
    };
    if (!sample_.coattention) return add_rows(sample_.rows, sample_.context);  // this needs no weights
    sample_.for_each_chunk([&] { add_rows(chunk_.rows, chunk_.context); });
  }

  // From the gradient of q2c to that of the summary, for `count` of the chunk's rows.
  void add_to_summary(int64_t first, int64_t count, Matrix q2c_grad) const {
    if (!sample_.coattention) return add_column_sums(q2c_grad, count, width_, summary_.data);
    gemm({sample_.columns, width_, count}, chunk_.weights.from_column(first), q2c_grad, summary_, summary_);
  }

  // From the outputs to the weights, the query's values and the summary, for one block of rows.
  void through_outputs(int64_t first, const BiAttentionOutputs& grad_outputs) {
    const BiAttentionSample& sample = sample_;
    const bool concat = sample.plan.call.concat;
    const Positions rows = chunk_.rows.slice(first, sample.kBlockRows);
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
    const Matrix weights = chunk_.weights.from_column(first), weights_grad = scores_.from_column(first);
    const Shape to_weights{sample.columns, rows.count, width_}, to_values{sample.columns, width_, rows.count};
    gemm_by_rows(to_weights, sample.query, c2q_grad, weights_grad, direct);
    gemm(to_values, weights, c2q_grad, query_, query_);
    if (sample.coattention) gemm_by_rows(to_weights, sample.summary, q2c_grad, weights_grad, weights_grad);
    if (sample.is_one_chunk()) add_to_summary(first, rows.count, q2c_grad);
    softmax_down_backward(weights, weights_grad, sample.columns, rows.count);
  }

  // From the summary to the chunk's pool weights.
  Matrix pool_weights_gradient(Scratch& scratch) const {
    const Matrix result = new_matrix(sample_.summaries, chunk_.kept, scratch);
    const Shape shape{sample_.summaries, chunk_.kept, width_};
    sample_.coattention ? gemm_by_rows(shape, summary_, chunk_.context, result)
                        : dot_rows(shape, summary_, chunk_.context, first_rows(chunk_.kept), result);
    return result;
  }

  // Over all the chunks, the weighted mean of summary_grad . context is summary_grad . summary. Far from zero, the
  // rounding error of that matters, and takes another round to find.
  void find_pool_means(Scratch& scratch) {
    pool_means_ = scratch.take<MeanGradient>(sample_.summaries);
    for (int64_t k = 0; k < sample_.summaries; ++k)
      pool_means_[k] = {splat(dot(summary_[k], sample_.summary[k], width_)), Vec{}};
    if (!sample_.centred.has_offsets()) return;
    sample_.for_each_chunk([&] {
      Scratch temporary;
      const Matrix grads = pool_weights_gradient(temporary);
      for (int64_t k = 0; k < sample_.summaries; ++k) {
        pool_means_[k].rest += mean_along(chunk_.pool_weights[k], grads[k], chunk_.kept, pool_means_[k].rounded[0]);
      }
    });
  }

  // From the summary to the scores.
  void through_summary() {
    const BiAttentionSample& sample = sample_;
    const int64_t kept = chunk_.kept;
    Scratch scratch;
    const Matrix pool_weights_grad = pool_weights_gradient(scratch);
    for (int64_t k = 0; k < sample.summaries; ++k) {
      pool_means_ ? softmax_along_backward(chunk_.pool_weights[k], pool_weights_grad[k], kept, kept, pool_means_[k])
                  : softmax_along_backward(chunk_.pool_weights[k], pool_weights_grad[k], kept, kept);
    }
    if (sample.coattention) return add(scores_, pool_weights_grad, sample.columns, kept);
    for (int64_t j = 0; j < sample.columns; ++j) {
      for (int64_t lane = 0; lane < kept; lane += kLanes) {
        add_to(scores_[j] + lane, chunk_.best[lane / kLanes] == int32_t(j) ? load(pool_weights_grad[0] + lane) : Vec{});
      }
    }
  }

  void write_context(const BiAttention& grads) const {
    const BiAttentionSample& sample = sample_;
    const bool separate = sample.plan.call.score_context.present();
    const Plane scored(separate ? grads.score_context : grads.context, sample.index);
    for (int64_t first = 0; first < chunk_.rows.count; first += sample.kBlockRows) {
      const Matrix values = context_.from_row(first);
      const int64_t kept = std::clamp<int64_t>(chunk_.kept - first, 0, sample.kBlockRows);
      gemm({kept, width_, sample.summaries}, transposed(chunk_.pool_weights.from_column(first)), summary_, values,
           values);
      gemm_into(scored, chunk_.rows.slice(first, sample.kBlockRows), width_, sample.columns,
                transposed(scores_.from_column(first)), sample.score_query.folded, separate ? Matrix{} : values);
    }
    if (separate) write({grads.context, sample.index}, chunk_.rows, width_, context_);
  }

  // From the chunk's scores to the folded query.
  void through_scores(bool is_first) const {
    const int64_t columns = sample_.columns;
    Scratch scratch;
    const Matrix share = is_first ? folded_ : new_matrix(columns, width_, scratch);
    gemm_exact({columns, width_, chunk_.rows.count}, scores_, chunk_.score_context, share);
    if (!is_first) add(folded_, share, columns, width_);
    for (int64_t j = 0; j < columns; ++j) terms_[j] += sum_along(scores_[j], chunk_.rows.count);
  }

  // Also records the sample's share of the weight's gradient.
  void write_query(const BiAttention& grads) const {
    const BiAttentionSample& sample = sample_;
    sample.score_query.backward(sample.index, folded_, terms_);
    if (!sample.plan.call.score_query.present()) add(query_, folded_, sample.columns, width_);
    write_kept({grads.query, sample.index}, sample.query_order, width_, query_);
    write_kept({grads.score_query, sample.index}, sample.query_order, width_, folded_);
  }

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
      const float *context = chunk_.context[first + r], *forth = c2q[r], *back = q2c[r];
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

  BiAttentionSample& sample_;
  const BiAttentionSample::Chunk& chunk_;
  Lookahead& ahead_;  // starts with the outputs' gradient
  const int64_t width_;
  // Gradients, shaped as the members of the sample and its chunk. The first two count the uses as values alone.
  const Matrix context_, query_, summary_, scores_, folded_;
  float* const terms_;
  MeanGradient* pool_means_ = nullptr;  // of each summary, if there are several chunks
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
    BiAttentionSample sample(plan, b, scratch);
    Backward(sample, ahead, scratch).run(grad_outputs, grads);
  });
  plan.weight.write_gradient(plan.batch, grads.weight, Plane());
}

}  // namespace fastmc::FASTMC_ISA
