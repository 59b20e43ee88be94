// Attention over at most one key, as in a sequence of one step. A strip would be nearly all overhead.
//
// The key's weight is 1 wherever it is seen. It still goes through the softmax's formulas, so that a score that is not
// finite gives what it gives elsewhere.
#include "cpu/kernels/masked_attention.h"

namespace fastmc::FASTMC_ISA {
namespace {

// Room for the rows of one query and its key, each padded with zeros to whole vectors.
class SingleKey {
 public:
  SingleKey(const AttentionPlan& plan, int64_t sample, Scratch& scratch)
      : plan_(plan),
        sample_(sample),
        visibility_(plan, sample),
        keys_(plan.keys[sample]),
        queries_(plan.queries[sample]),
        rows_(new_matrix(kRowCount, plan.width > plan.value_width ? plan.width : plan.value_width, scratch)) {}

  void forward(const AttentionOutputs& outputs) const {
    for (int64_t head = 0; head < plan_.heads; ++head) {
      if (head % plan_.group == 0) read_key(head / plan_.group);
      const Plane output = of(outputs.output, head), weights = of(outputs.weights, head);
      if (plan_.key_length > keys_.count || queries_.padded().count)
        write_zeros(weights, queries_.all, plan_.key_length);
      for (int64_t i = 0; i < queries_.count; ++i) {
        const float weight = weight_of(head, queries_.all[i]);
        write_scaled(output, queries_.all[i], plan_.value_width, weight, rows_[kValue]);
        if (weights && keys_.count) write_one(weights, queries_.all[i], keys_.all[0], weight);
      }
      write_zeros(output, queries_.padded(), plan_.value_width);
    }
  }

  void backward(const AttentionOutputs& grad_outputs, const MaskedAttention& grads) const {
    const int64_t width = plan_.width, value_width = plan_.value_width;
    for (int64_t key_head = 0; key_head < plan_.key_heads; ++key_head) {
      read_key(key_head);
      for (int64_t i = 0; i < rows_.stride; i += kLanes)
        store(rows_[kKeyGrad] + i, Vec{}), store(rows_[kValueGrad] + i, Vec{});
      for (int64_t head = key_head * plan_.group; head < (key_head + 1) * plan_.group; ++head) {
        const Plane query_grad = of(grads.query, head), weights_grad = of(grad_outputs.weights, head);
        for (int64_t i = 0; i < queries_.count; ++i) {
          const int64_t position = queries_.all[i];
          const float weight = weight_of(head, position);
          read(of(grad_outputs.output, head), position, value_width, rows_[kOutputGrad]);
          const float direct = weights_grad && keys_.count ? read_one(weights_grad, position, keys_.all[0]) : 0;
          const float weight_grad = keys_.count ? dot(rows_[kOutputGrad], rows_[kValue], value_width) + direct : 0;
          const float score_grad = weight * (weight_grad - weight * weight_grad) * float(plan_.call.scale);
          write_scaled(query_grad, position, width, score_grad, rows_[kKey]);
          add_scaled(rows_[kKeyGrad], width, score_grad, rows_[kQuery]);
          add_scaled(rows_[kValueGrad], value_width, weight, rows_[kOutputGrad]);
        }
        write_zeros(query_grad, queries_.padded(), width);
      }
      write_kept(of(grads.key, key_head), keys_, width, rows_.from_row(kKeyGrad));
      write_kept(of(grads.value, key_head), keys_, value_width, rows_.from_row(kValueGrad));
    }
  }

 private:
  enum Row { kQuery, kKey, kValue, kResult, kOutputGrad, kKeyGrad, kValueGrad, kRowCount };

  Plane of(const View& tensor, int64_t head) const { return {tensor, sample_, head}; }

  // A sample without a key reads zeros.
  void read_key(int64_t key_head) const {
    const int64_t position = keys_.count ? keys_.all[0] : 0;
    read(keys_.count ? of(plan_.call.key, key_head) : Plane(), position, plan_.width, rows_[kKey]);
    read(keys_.count ? of(plan_.call.value, key_head) : Plane(), position, plan_.value_width, rows_[kValue]);
  }

  // This also reads the query.
  float weight_of(int64_t head, int64_t position) const {
    read(of(plan_.call.query, head), position, plan_.width, rows_[kQuery]);
    if (visibility_.between(position, position).count == 0) return 0;
    const float score = dot(rows_[kQuery], rows_[kKey], plan_.width) * float(plan_.call.scale);
    return score == -kInfinity ? 0 : 1 + (score - score);
  }

  void write_scaled(const Plane& to, int64_t position, int64_t width, float factor, const float* row) const {
    for (int64_t i = 0; i < width; i += kLanes) store(rows_[kResult] + i, factor * load(row + i));
    write(to, position, width, rows_[kResult]);
  }

  static void add_scaled(float* sums, int64_t width, float factor, const float* row) {
    for (int64_t i = 0; i < width; i += kLanes) add_to(sums + i, factor * load(row + i));
  }

  const AttentionPlan& plan_;
  const int64_t sample_;
  const Visibility visibility_;
  const Order keys_, queries_;
  const Matrix rows_;
};

}  // namespace

void attend_single_key(const AttentionPlan& plan, const AttentionOutputs& outputs) {
  parallel(plan.batch, plan.workers,
           [&](int64_t b, Scratch& scratch) { SingleKey(plan, b, scratch).forward(outputs); });
}

void attend_single_key_backward(const AttentionPlan& plan, const AttentionOutputs& grad_outputs,
                                const MaskedAttention& grads) {
  parallel(plan.batch, plan.workers,
           [&](int64_t b, Scratch& scratch) { SingleKey(plan, b, scratch).backward(grad_outputs, grads); });
}

}  // namespace fastmc::FASTMC_ISA
