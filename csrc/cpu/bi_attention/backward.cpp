// The backward pass of bi-attention, in the notation of bi_attention.h. A task takes one sample, and recomputes its
// forward pass. If the output is concatenated, its gradient [g1; g2; g3; g4] first gives
//
//   dC = g1 + g3 * c2q + g4 * q2c,   d c2q = g2 + g3 * C,   d q2c = g4 * C
//
// Then, with the terms in braces for "coattention" mode only:
//
//   d weights      = d c2q Q^T + {d q2c summary^T} + the gradient of the returned weights
//   dQ             = weights^T d c2q
//   d summary      = {weights^T d q2c}, or in "max" mode the sum of the rows of d q2c
//   d pool_weights = d summary C^T,   dC += pool_weights^T d summary
//   dS             = softmax_backward(weights, d weights) + softmax_backward(pool_weights, d pool_weights)
//
// In "max" mode, the second term of dS goes only to the largest score of each row. dS then reaches the context, the
// query and the weight as in trilinear_similarity.cpp.
//
// The outputs' gradient is read once, unless the sample has several chunks. Each chunk needs the whole of d summary, so
// a first sweep over the chunks then computes that.
#include <algorithm>

#include "cpu/bi_attention/bi_attention.h"
#include "cpu/entries.h"
#include "cpu/matmul/dot_rows.h"

namespace fastmc::FASTMC_ISA {
namespace {

// The gradients that accumulate over a sample's chunks. Each part has its own, and they are added in order at the end.
struct GradSums {
  Matrix query;  // through c2q only, not through the scores
  Matrix summary, folded, query_terms;
  bool has_folded;  // false until the first chunk has written `folded`, which starts uninitialised
};

// Adds the contribution of `count` rows of d q2c to d summary.
void add_summary_grad(const BiAttentionSample& sample, Matrix weights, int64_t count, Matrix q2c_grad,
                      Matrix summary_grad) {
  if (!sample.coattention) return add_column_sums(q2c_grad, count, sample.width, summary_grad.data);
  sample.problem.multiplier.gemm({sample.columns, sample.width, count}, weights, q2c_grad, summary_grad, summary_grad);
}

// Returns d pool_weights = d summary C^T for one chunk.
Matrix pool_weights_gradient(const BiAttentionSample& sample, const BiAttentionChunk& chunk, Matrix summary_grad,
                             Scratch& scratch) {
  const Matrix result = new_matrix(sample.summary_rows, chunk.kept, scratch);
  const GemmShape shape{sample.summary_rows, chunk.kept, sample.width};
  sample.coattention ? sample.problem.multiplier.gemm_transposed_right(shape, summary_grad, chunk.context, result)
                     : dot_rows(shape, summary_grad, chunk.context, first_rows(chunk.kept), result);
  return result;
}

// The backward pass of one chunk.
class ChunkBackward {
 public:
  // For a sample of several chunks, `summary_grad` is already complete, and `pool_means` holds the mean gradient of
  // each pool softmax. For a single chunk, `pool_means` is null and `summary_grad` is accumulated here.
  ChunkBackward(const BiAttentionSample& sample, const BiAttentionChunk& chunk, GradSums& sums, Matrix summary_grad,
                const MeanGradient* pool_means, Scratch& scratch)
      : sample_(sample),
        chunk_(chunk),
        sums_(sums),
        pool_means_(pool_means),
        width_(sample.width),
        context_grad_(new_matrix(chunk.rows.count, width_, scratch)),
        summary_grad_(summary_grad),
        score_grads_(new_matrix(sample.columns, chunk.rows.count, scratch)) {}

  void run(const BiAttentionOutputs& grad_outputs, const BiAttention& grads) {
    for (int64_t first = 0; first < chunk_.rows.count; first += sample_.kBlockRows) {
      backward_outputs(first, grad_outputs);
    }
    backward_summary();
    write_context_grad(grads);
    backward_scores();
  }

 private:
  // Backpropagates one block of rows from the outputs to the query, the summary and, through the weights, the scores.
  void backward_outputs(int64_t first, const BiAttentionOutputs& grad_outputs) {
    const BiAttentionSample& sample = sample_;
    const bool concat = sample.problem.call.concat;
    const Positions rows = chunk_.rows.slice(first, sample.kBlockRows);
    Scratch scratch;
    const Matrix c2q_grad = new_matrix(rows.count, width_, scratch), q2c_grad = new_matrix(rows.count, width_, scratch);
    if (concat) {
      split_concatenation(first, rows, {grad_outputs.concatenated, sample.index}, c2q_grad, q2c_grad);
    } else {
      read({grad_outputs.c2q, sample.index}, rows, width_, c2q_grad);
      read({grad_outputs.q2c, sample.index}, rows, width_, q2c_grad);
      read(Plane(), rows, width_, context_grad_.from_row(first));
    }

    const Plane returned_weights_grad(grad_outputs.weights, sample.index);
    const Matrix returned_grad =
        returned_weights_grad ? read_tile(returned_weights_grad, rows, sample.query_layout.kept(), scratch) : Matrix{};
    const Matrix weights = chunk_.weights.from_column(first), weights_grad = score_grads_.from_column(first);
    const GemmShape to_weights{sample.columns, rows.count, width_}, to_values{sample.columns, width_, rows.count};
    sample.problem.multiplier.gemm_transposed_right(to_weights, sample.query, c2q_grad, weights_grad, returned_grad);
    sample.problem.multiplier.gemm(to_values, weights, c2q_grad, sums_.query, sums_.query);
    if (sample.coattention)
      sample.problem.multiplier.gemm_transposed_right(to_weights, sample.summary, q2c_grad, weights_grad, weights_grad);
    if (sample.is_one_chunk()) add_summary_grad(sample, weights, rows.count, q2c_grad, summary_grad_);
    softmax_columns_backward(weights, weights_grad, sample.columns, rows.count);
  }

  // Backpropagates from the summary, through the pool weights, to the scores.
  void backward_summary() {
    const BiAttentionSample& sample = sample_;
    const int64_t kept = chunk_.kept;
    Scratch scratch;
    const Matrix pool_weights_grad = pool_weights_gradient(sample, chunk_, summary_grad_, scratch);
    for (int64_t k = 0; k < sample.summary_rows; ++k) {
      pool_means_ ? softmax_row_backward(chunk_.pool_weights[k], pool_weights_grad[k], kept, kept, pool_means_[k])
                  : softmax_row_backward(chunk_.pool_weights[k], pool_weights_grad[k], kept, kept);
    }
    if (sample.coattention) return add(score_grads_, pool_weights_grad, sample.columns, kept);
    for (int64_t j = 0; j < sample.columns; ++j) {
      for (int64_t lane = 0; lane < kept; lane += kLanes) {
        add_to(score_grads_[j] + lane,
               chunk_.argmax[lane / kLanes] == int32_t(j) ? load(pool_weights_grad[0] + lane) : Vec{});
      }
    }
  }

  // Completes and writes the context's gradient. Its part through the scores goes to score_context, if the call has
  // one.
  void write_context_grad(const BiAttention& grads) const {
    const BiAttentionSample& sample = sample_;
    const bool has_score_context = sample.problem.call.score_context.present();
    Scratch scratch;
    const Matrix folded = sample.problem.multiplier.right(sample.score_query.folded, sample.columns, width_, scratch);
    const Plane scored_context_grad(has_score_context ? grads.score_context : grads.context, sample.index);
    for (int64_t first = 0; first < chunk_.rows.count; first += sample.kBlockRows) {
      const Matrix values = context_grad_.from_row(first);
      const int64_t kept = std::clamp<int64_t>(chunk_.kept - first, 0, sample.kBlockRows);
      gemm({kept, width_, sample.summary_rows}, transposed(chunk_.pool_weights.from_column(first)), summary_grad_,
           values, values);
      sample.problem.multiplier.multiply_into(scored_context_grad, chunk_.rows.slice(first, sample.kBlockRows), width_,
                                              sample.columns, transposed(score_grads_.from_column(first)), folded,
                                              has_score_context ? Matrix{} : values);
    }
    if (has_score_context) write({grads.context, sample.index}, chunk_.rows, width_, context_grad_);
  }

  // Backpropagates from the chunk's scores to the folded query and the query terms.
  void backward_scores() const {
    const int64_t columns = sample_.columns;
    Scratch scratch;
    const Matrix chunk_grad = sums_.has_folded ? new_matrix(columns, width_, scratch) : sums_.folded;
    sample_.problem.multiplier.gemm_exact_width({columns, width_, chunk_.rows.count}, score_grads_,
                                                chunk_.score_context, chunk_grad);
    if (std::exchange(sums_.has_folded, true)) add(sums_.folded, chunk_grad, columns, width_);
    for (int64_t j = 0; j < columns; ++j) sums_.query_terms[0][j] += sum_row(score_grads_[j], chunk_.rows.count);
  }

  // Backpropagates from [c; c2q; c * c2q; c * q2c] to c, c2q and q2c.
  void split_concatenation(int64_t first, Positions rows, Plane grad_outputs, Matrix c2q_grad, Matrix q2c_grad) {
    const int64_t width = width_;
    Scratch scratch;
    const Matrix c2q = new_matrix(rows.count, width, scratch);
    Matrix q2c = new_matrix(rows.count, width, scratch);
    sample_.attend(chunk_, first, rows.count, c2q, q2c);
    float* copy = new_matrix(1, 4 * width, scratch).data;
    for (int64_t r = 0; r < rows.count; ++r) {
      if (!grad_outputs.has_float_rows()) read(grad_outputs, rows[r], 4 * width, copy);
      const float* grad_row =
          grad_outputs.has_float_rows() ? reinterpret_cast<const float*>(grad_outputs.row(rows[r])) : copy;
      // The task queued the outputs' gradient first, so this keeps the prefetches kRowsAhead rows ahead of the loop.
      if (sample_.is_one_chunk()) {
        Prefetcher::active->fetch_until((first + r + kRowsAhead) * 4 * width * grad_outputs.column_bytes);
      }
      const float *context = chunk_.context[first + r], *c2q_row = c2q[r], *q2c_row = q2c[r];
      float *context_grad_row = context_grad_[first + r], *c2q_grad_row = c2q_grad[r], *q2c_grad_row = q2c_grad[r];
      const auto split = [=](int64_t i, auto... count) __attribute__((always_inline)) {
        const Vec c = load(context + i, count...), g3 = load(grad_row + 2 * width + i, count...);
        const Vec g4 = load(grad_row + 3 * width + i, count...);
        store(context_grad_row + i, load(grad_row + i, count...) + g3 * load(c2q_row + i) + g4 * load(q2c_row + i));
        store(c2q_grad_row + i, load(grad_row + width + i, count...) + g3 * c);
        store(q2c_grad_row + i, g4 * c);
      };
      int64_t i = 0;
      for (; i + kLanes <= width; i += kLanes) split(i);
      if (i < width) split(i, width - i);
    }
  }

  static constexpr int64_t kRowsAhead = 4;

  const BiAttentionSample& sample_;
  const BiAttentionChunk& chunk_;
  GradSums& sums_;
  const MeanGradient* const pool_means_;
  const int64_t width_;
  // `context_grad_` leaves out the part that comes through the scores, and `score_grads_` is transposed like the
  // weights.
  const Matrix context_grad_, summary_grad_, score_grads_;
};

// The first sweep over a sample of several chunks. It leaves the whole of d summary in the first part's sums.
void sum_summary_grad(const BiAttentionSample& sample, const BiAttentionOutputs& grad_outputs, const GradSums* sums) {
  const int64_t width = sample.width;
  const bool concat = sample.problem.call.concat;
  const Plane source = concat ? Plane(grad_outputs.concatenated, sample.index).from_column(3 * width)
                              : Plane(grad_outputs.q2c, sample.index);
  const auto add_rows = [&](Positions all, Matrix context, Matrix weights, Matrix summary_grad) {
    for (int64_t first = 0; first < all.count; first += kTileQueries) {
      Scratch scratch;
      const Positions rows = all.slice(first, kTileQueries);
      const Matrix q2c_grad = gather(source, rows, width, scratch);
      const Matrix values = gather(context.from_row(first), first_rows(concat ? rows.count : 0), width, scratch);
      for (int64_t r = 0; concat && r < rows.count; ++r) {
        for (int64_t i = 0; i < width; i += kLanes) store(q2c_grad[r] + i, load(q2c_grad[r] + i) * load(values[r] + i));
      }
      add_summary_grad(sample, weights.data ? weights.from_column(first) : weights, rows.count, q2c_grad, summary_grad);
    }
  };
  if (!sample.coattention) return add_rows(sample.rows, sample.context, {}, sums->summary);  // this needs no weights
  sample.for_each_chunk([&](const BiAttentionChunk& chunk, int64_t part) {
    add_rows(chunk.rows, chunk.context, chunk.weights, sums[part].summary);
  });
  for (int part = 1; part < sample.parts; ++part) add(sums->summary, sums[part].summary, sample.summary_rows, width);
}

// Returns sum(pool_weights * d pool_weights) over all the chunks, for each pool softmax. That equals d summary .
// summary, which needs no sweep. For inputs far from zero its rounding error matters, and another sweep finds the
// residual.
const MeanGradient* find_pool_means(const BiAttentionSample& sample, Matrix summary_grad, Scratch& scratch) {
  MeanGradient* means = scratch.allocate<MeanGradient>(sample.summary_rows);
  for (int64_t k = 0; k < sample.summary_rows; ++k) {
    means[k] = {splat(dot(summary_grad[k], sample.summary[k], sample.width)), Vec{}};
  }
  if (!sample.centred.has_offsets()) return means;
  const Matrix residuals = zero_matrix(sample.parts, sample.summary_rows, scratch);
  sample.for_each_chunk([&](const BiAttentionChunk& chunk, int64_t part) {
    Scratch chunk_scratch;
    const Matrix grads = pool_weights_gradient(sample, chunk, summary_grad, chunk_scratch);
    for (int64_t k = 0; k < sample.summary_rows; ++k) {
      residuals[part][k] += mean_gradient_row(chunk.pool_weights[k], grads[k], chunk.kept, means[k].rounded[0]);
    }
  });
  for (int part = 0; part < sample.parts; ++part) {
    for (int64_t k = 0; k < sample.summary_rows; ++k) means[k].residual += residuals[part][k];
  }
  return means;
}

// Writes one sample's input gradients, and stores its share of the weight's gradient.
void sample_backward(const BiAttentionSample& sample, const BiAttentionOutputs& grad_outputs, const BiAttention& grads,
                     Scratch& scratch) {
  const int64_t columns = sample.columns, width = sample.width;
  GradSums* const sums = scratch.allocate<GradSums>(sample.parts);
  for (int part = 0; part < sample.parts; ++part) {
    sums[part] = {zero_matrix(columns, width, scratch), zero_matrix(sample.summary_rows, width, scratch),
                  new_matrix(columns, width, scratch), zero_matrix(1, columns, scratch), false};
  }
  const MeanGradient* pool_means = nullptr;
  if (!sample.is_one_chunk()) {
    sum_summary_grad(sample, grad_outputs, sums);
    pool_means = find_pool_means(sample, sums->summary, scratch);
  }
  sample.for_each_chunk([&](const BiAttentionChunk& chunk, int64_t part) {
    Scratch chunk_scratch;
    ChunkBackward(sample, chunk, sums[part], sums->summary, pool_means, chunk_scratch).run(grad_outputs, grads);
  });
  sample.zero_skipped(grads.context, width);
  sample.zero_skipped(grads.score_context, width);

  for (int part = 1; part < sample.parts; ++part) {
    add(sums->query, sums[part].query, columns, width);
    add(sums->folded, sums[part].folded, columns, width);
    add(sums->query_terms, sums[part].query_terms, 1, columns);
  }
  sample.score_query.backward(sample.index, sums->folded, sums->query_terms.data);
  if (!sample.problem.call.score_query.present()) add(sums->query, sums->folded, columns, width);
  write_kept({grads.query, sample.index}, sample.query_layout, width, sums->query);
  write_kept({grads.score_query, sample.index}, sample.query_layout, width, sums->folded);
}

}  // namespace

template <>
void backward(const BiAttention& call, const Tensors&, const Tensors& grad_list, const BiAttention& grads) {
  const BiAttentionOutputs grad_outputs(call, grad_list);
  const View& first_grad_output = call.concat ? grad_outputs.concatenated : grad_outputs.c2q;
  Scratch shared_scratch;
  BiAttentionProblem problem(call, shared_scratch);
  problem.weight.start_gradient(problem.batch, shared_scratch);
  parallel(problem.batch, problem.workers, [&](int64_t b, Scratch& scratch) {
    const Positions rows = problem.rows(b);
    Prefetcher prefetcher;
    prefetcher.add({first_grad_output, b}, rows, first_grad_output.size[2]);
    prefetcher.add({grads.context, b}, rows, problem.width);
    if (b + 1 < problem.batch) prefetcher.add({call.context, b + 1}, problem.rows(b + 1), problem.width);
    sample_backward(BiAttentionSample(problem, b, scratch), grad_outputs, grads, scratch);
  });
  problem.weight.write_gradient(problem.batch, grads.weight, Plane());
}

}  // namespace fastmc::FASTMC_ISA
