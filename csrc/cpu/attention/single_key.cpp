// Attention over at most one key, as in a sequence of one step, where a tile would be nearly all overhead. A task takes
// one sample.
//
// The key's weight is 1 for each query that sees it, so the output is the value, and dQ and dK are 0. The code still
// follows the formulas in masked_attention.h, so that an infinite or NaN score gives the same result as it does there.
#include "cpu/attention/masked_attention.h"

namespace fastmc::FASTMC_ISA {
namespace {

// Both passes for one sample. `rows_` holds the current query, key and so on, each zero-padded to whole vectors.
class SingleKey {
 public:
  SingleKey(const AttentionProblem& problem, int64_t sample, Scratch& scratch)
      : problem_(problem),
        sample_(sample),
        visibility_(problem, sample),
        keys_(problem.keys[sample]),
        queries_(problem.queries[sample]),
        rows_(new_matrix(kRowCount, problem.width > problem.value_width ? problem.width : problem.value_width,
                         scratch)) {}

  void forward(const AttentionOutputs& outputs) const {
    for (int64_t head = 0; head < problem_.heads; ++head) {
      if (head % problem_.group_size == 0) read_key(head / problem_.group_size);
      const Plane output = of_head(outputs.output, head), weights = of_head(outputs.weights, head);
      if (problem_.key_length > keys_.count || queries_.padded().count) {
        write_zeros(weights, queries_.all, problem_.key_length);
      }
      for (int64_t i = 0; i < queries_.count; ++i) {
        const float weight = read_query_and_weigh(head, queries_.all[i]);
        write_scaled(output, queries_.all[i], problem_.value_width, weight, rows_[kValue]);
        if (weights && keys_.count) write_one(weights, queries_.all[i], keys_.all[0], weight);
      }
      write_zeros(output, queries_.padded(), problem_.value_width);
    }
  }

  void backward(const AttentionOutputs& grad_outputs, const MaskedAttention& grads) const {
    const int64_t width = problem_.width, value_width = problem_.value_width;
    for (int64_t key_head = 0; key_head < problem_.key_heads; ++key_head) {
      read_key(key_head);
      for (int64_t i = 0; i < rows_.stride; i += kLanes) {
        store(rows_[kKeyGrad] + i, Vec{}), store(rows_[kValueGrad] + i, Vec{});
      }
      for (int64_t head = key_head * problem_.group_size; head < (key_head + 1) * problem_.group_size; ++head) {
        const Plane query_grad = of_head(grads.query, head), weights_grad = of_head(grad_outputs.weights, head);
        for (int64_t i = 0; i < queries_.count; ++i) {
          const int64_t position = queries_.all[i];
          const float weight = read_query_and_weigh(head, position);
          read(of_head(grad_outputs.output, head), position, value_width, rows_[kOutputGrad]);
          const float returned_grad = weights_grad && keys_.count ? read_one(weights_grad, position, keys_.all[0]) : 0;
          const float weight_grad =
              keys_.count ? dot(rows_[kOutputGrad], rows_[kValue], value_width) + returned_grad : 0;
          const float score_grad = weight * (weight_grad - weight * weight_grad) * float(problem_.call.scale);
          write_scaled(query_grad, position, width, score_grad, rows_[kKey]);
          add_scaled(rows_[kKeyGrad], width, score_grad, rows_[kQuery]);
          add_scaled(rows_[kValueGrad], value_width, weight, rows_[kOutputGrad]);
        }
        write_zeros(query_grad, queries_.padded(), width);
      }
      write_kept(of_head(grads.key, key_head), keys_, width, rows_.from_row(kKeyGrad));
      write_kept(of_head(grads.value, key_head), keys_, value_width, rows_.from_row(kValueGrad));
    }
  }

 private:
  enum Row { kQuery, kKey, kValue, kResult, kOutputGrad, kKeyGrad, kValueGrad, kRowCount };

  Plane of_head(const View& tensor, int64_t head) const { return {tensor, sample_, head}; }

  // A sample without a key reads zeros.
  void read_key(int64_t key_head) const {
    const int64_t position = keys_.count ? keys_.all[0] : 0;
    read(keys_.count ? of_head(problem_.call.key, key_head) : Plane(), position, problem_.width, rows_[kKey]);
    read(keys_.count ? of_head(problem_.call.value, key_head) : Plane(), position, problem_.value_width, rows_[kValue]);
  }

  // Reads the query at `position` into rows_[kQuery], and returns its softmax weight.
  float read_query_and_weigh(int64_t head, int64_t position) const {
    read(of_head(problem_.call.query, head), position, problem_.width, rows_[kQuery]);
    if (visibility_.between(position, position).count == 0) return 0;
    const float score = dot(rows_[kQuery], rows_[kKey], problem_.width) * float(problem_.call.scale);
    return score == -kInfinity ? 0 : 1 + (score - score);  // NaN if the score is NaN or plus infinity
  }

  void write_scaled(const Plane& to, int64_t position, int64_t width, float factor, const float* row) const {
    for (int64_t i = 0; i < width; i += kLanes) store(rows_[kResult] + i, factor * load(row + i));
    write(to, position, width, rows_[kResult]);
  }

  static void add_scaled(float* sums, int64_t width, float factor, const float* row) {
    for (int64_t i = 0; i < width; i += kLanes) add_to(sums + i, factor * load(row + i));
  }

  const AttentionProblem& problem_;
  const int64_t sample_;
  const Visibility visibility_;
  const SampleLayout keys_, queries_;
  const Matrix rows_;
};

}  // namespace

void attend_single_key(const AttentionProblem& problem, const AttentionOutputs& outputs) {
  parallel(problem.batch, problem.workers,
           [&](int64_t b, Scratch& scratch) { SingleKey(problem, b, scratch).forward(outputs); });
}

void attend_single_key_backward(const AttentionProblem& problem, const AttentionOutputs& grad_outputs,
                                const MaskedAttention& grads) {
  parallel(problem.batch, problem.workers,
           [&](int64_t b, Scratch& scratch) { SingleKey(problem, b, scratch).backward(grad_outputs, grads); });
}

}  // namespace fastmc::FASTMC_ISA
