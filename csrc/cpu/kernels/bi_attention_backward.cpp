// The forward steps in reverse, for one sample to a task. The outputs' gradient is read once, unless the sample
// is taken in chunks: then a first round over them finds the summary's gradient, which each of them needs.
#include <algorithm>

#include "cpu/kernels/bi_attention.h"
#include "cpu/kernels/dot_rows.h"
#include "cpu/kernels/entries.h"

namespace fastmc::FASTMC_ISA {
namespace {

// The gradients that add up over a sample's chunks, shaped as the sample's members. Each part has its own.
struct Sums {
  Matrix query;  // of its use as values alone
  Matrix summary, folded, terms;
  bool has_folded;  // the first chunk writes that one, so it is not cleared
};

// From the gradient of q2c to that of the summary, for `count` rows with these weights.
void add_to_summary(const BiAttentionSample& sample, Matrix weights, int64_t count, Matrix q2c_grad,
                    Matrix summary_grad) {
  if (!sample.coattention) return add_column_sums(q2c_grad, count, sample.width, summary_grad.data);
  gemm({sample.columns, sample.width, count}, weights, q2c_grad, summary_grad, summary_grad);
}

// From the summary to a chunk's pool weights.
Matrix pool_weights_gradient(const BiAttentionSample& sample, const BiAttentionChunk& chunk, Matrix summary_grad,
                             Scratch& scratch) {
  const Matrix result = new_matrix(sample.summaries, chunk.kept, scratch);
  const Shape shape{sample.summaries, chunk.kept, sample.width};
  sample.coattention ? gemm_by_rows(shape, summary_grad, chunk.context, result)
                     : dot_rows(shape, summary_grad, chunk.context, first_rows(chunk.kept), result);
  return result;
}

// The backward pass of one chunk.
class ChunkBackward {
 public:
  // A sample of several chunks gives the gradient of its whole summary, and the mean for each of its softmaxes.
  ChunkBackward(const BiAttentionSample& sample, const BiAttentionChunk& chunk, Sums& sums, Matrix summary_grad,
                const MeanGradient* pool_means, Scratch& scratch)
      : sample_(sample),
        chunk_(chunk),
        sums_(sums),
        pool_means_(pool_means),
        width_(sample.width),
        context_(new_matrix(chunk.rows.count, width_, scratch)),
        summary_(summary_grad),
        scores_(new_matrix(sample.columns, chunk.rows.count, scratch)) {}

  void run(const BiAttentionOutputs& grad_outputs, const BiAttention& grads) {
    for (int64_t first = 0; first < chunk_.rows.count; first += sample_.kBlockRows)
      through_outputs(first, grad_outputs);
    through_summary();
    write_context(grads);
    through_scores();
  }

 private:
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
    gemm(to_values, weights, c2q_grad, sums_.query, sums_.query);
    if (sample.coattention) gemm_by_rows(to_weights, sample.summary, q2c_grad, weights_grad, weights_grad);
    if (sample.is_one_chunk()) add_to_summary(sample, weights, rows.count, q2c_grad, summary_);
    softmax_down_backward(weights, weights_grad, sample.columns, rows.count);
  }

  // From the summary to the scores.
  void through_summary() {
    const BiAttentionSample& sample = sample_;
    const int64_t kept = chunk_.kept;
    Scratch scratch;
    const Matrix pool_weights_grad = pool_weights_gradient(sample, chunk_, summary_, scratch);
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
  void through_scores() const {
    const int64_t columns = sample_.columns;
    Scratch scratch;
    const Matrix share = sums_.has_folded ? new_matrix(columns, width_, scratch) : sums_.folded;
    gemm_exact({columns, width_, chunk_.rows.count}, scores_, chunk_.score_context, share);
    if (std::exchange(sums_.has_folded, true)) add(sums_.folded, share, columns, width_);
    for (int64_t j = 0; j < columns; ++j) sums_.terms[0][j] += sum_along(scores_[j], chunk_.rows.count);
  }

  // From the gradient of [c; c2q; c * c2q; c * q2c] to those of c, c2q and q2c.
  void split_concatenation(int64_t first, Positions rows, Plane grad_outputs, Matrix c2q_grad, Matrix q2c_grad) {
    const int64_t width = width_;
    Scratch scratch;
    const Matrix c2q = new_matrix(rows.count, width, scratch);
    Matrix q2c = new_matrix(rows.count, width, scratch);
    sample_.attend(chunk_, first, rows.count, c2q, q2c);
    float* copy = new_matrix(1, 4 * width, scratch).data;
    for (int64_t r = 0; r < rows.count; ++r) {
      if (!grad_outputs.has_float_rows()) read(grad_outputs, rows[r], 4 * width, copy);
      const float* parts =
          grad_outputs.has_float_rows() ? reinterpret_cast<const float*>(grad_outputs.row(rows[r])) : copy;
      // A whole sample has asked for the outputs' gradient first.
      if (sample_.is_one_chunk())
        Lookahead::active->reach((first + r + kRowsAhead) * 4 * width * grad_outputs.column_bytes);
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

  const BiAttentionSample& sample_;
  const BiAttentionChunk& chunk_;
  Sums& sums_;
  const MeanGradient* const pool_means_;
  const int64_t width_;
  // Gradients, shaped as the members of the sample and the chunk. The first counts the uses as values alone.
  const Matrix context_, summary_, scores_;
};

// The first round over a sample of several chunks. It leaves the summary's whole gradient in the first part's sums.
void gather_summary_grad(const BiAttentionSample& sample, const BiAttentionOutputs& grad_outputs, const Sums* sums) {
  const int64_t width = sample.width;
  const bool concat = sample.plan.call.concat;
  const Plane source = concat ? Plane(grad_outputs.concatenated, sample.index).from_column(3 * width)
                              : Plane(grad_outputs.q2c, sample.index);
  const auto add_rows = [&](Positions all, Matrix context, Matrix weights, Matrix summary_grad) {
    for (int64_t first = 0; first < all.count; first += kStripWidth) {
      Scratch scratch;
      const Positions rows = all.slice(first, kStripWidth);
      const Matrix q2c_grad = gather(source, rows, width, scratch);
      const Matrix values = gather(context.from_row(first), first_rows(concat ? rows.count : 0), width, scratch);
      for (int64_t r = 0; concat && r < rows.count; ++r) {
        for (int64_t i = 0; i < width; i += kLanes) store(q2c_grad[r] + i, load(q2c_grad[r] + i) * load(values[r] + i));
      }
      add_to_summary(sample, weights.data ? weights.from_column(first) : weights, rows.count, q2c_grad, summary_grad);
    }
  };
  if (!sample.coattention) return add_rows(sample.rows, sample.context, {}, sums->summary);  // this needs no weights
  sample.for_each_chunk([&](const BiAttentionChunk& chunk, int64_t part) {
    add_rows(chunk.rows, chunk.context, chunk.weights, sums[part].summary);
  });
  for (int part = 1; part < sample.parts; ++part) add(sums->summary, sums[part].summary, sample.summaries, width);
}

// Over all the chunks, the weighted mean of summary_grad . context is summary_grad . summary. Far from zero, the
// rounding error of that matters, and takes another round to find.
const MeanGradient* find_pool_means(const BiAttentionSample& sample, Matrix summary_grad, Scratch& scratch) {
  MeanGradient* means = scratch.take<MeanGradient>(sample.summaries);
  for (int64_t k = 0; k < sample.summaries; ++k)
    means[k] = {splat(dot(summary_grad[k], sample.summary[k], sample.width)), Vec{}};
  if (!sample.centred.has_offsets()) return means;
  const Matrix rests = zero_matrix(sample.parts, sample.summaries, scratch);
  sample.for_each_chunk([&](const BiAttentionChunk& chunk, int64_t part) {
    Scratch temporary;
    const Matrix grads = pool_weights_gradient(sample, chunk, summary_grad, temporary);
    for (int64_t k = 0; k < sample.summaries; ++k) {
      rests[part][k] += mean_along(chunk.pool_weights[k], grads[k], chunk.kept, means[k].rounded[0]);
    }
  });
  for (int part = 0; part < sample.parts; ++part) {
    for (int64_t k = 0; k < sample.summaries; ++k) means[k].rest += rests[part][k];
  }
  return means;
}

// This also records the sample's share of the weight's gradient.
void sample_backward(const BiAttentionSample& sample, const BiAttentionOutputs& grad_outputs, const BiAttention& grads,
                     Scratch& scratch) {
  const int64_t columns = sample.columns, width = sample.width;
  Sums* const sums = scratch.take<Sums>(sample.parts);
  for (int part = 0; part < sample.parts; ++part) {
    sums[part] = {zero_matrix(columns, width, scratch), zero_matrix(sample.summaries, width, scratch),
                  new_matrix(columns, width, scratch), zero_matrix(1, columns, scratch), false};
  }
  const MeanGradient* pool_means = nullptr;
  if (!sample.is_one_chunk()) {
    gather_summary_grad(sample, grad_outputs, sums);
    pool_means = find_pool_means(sample, sums->summary, scratch);
  }
  sample.for_each_chunk([&](const BiAttentionChunk& chunk, int64_t part) {
    Scratch own;
    ChunkBackward(sample, chunk, sums[part], sums->summary, pool_means, own).run(grad_outputs, grads);
  });
  sample.zero_skipped(grads.context, width);
  sample.zero_skipped(grads.score_context, width);

  for (int part = 1; part < sample.parts; ++part) {
    add(sums->query, sums[part].query, columns, width);
    add(sums->folded, sums[part].folded, columns, width);
    add(sums->terms, sums[part].terms, 1, columns);
  }
  sample.score_query.backward(sample.index, sums->folded, sums->terms.data);
  if (!sample.plan.call.score_query.present()) add(sums->query, sums->folded, columns, width);
  write_kept({grads.query, sample.index}, sample.query_order, width, sums->query);
  write_kept({grads.score_query, sample.index}, sample.query_order, width, sums->folded);
}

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
    sample_backward(BiAttentionSample(plan, b, scratch), grad_outputs, grads, scratch);
  });
  plan.weight.write_gradient(plan.batch, grads.weight, Plane());
}

}  // namespace fastmc::FASTMC_ISA
