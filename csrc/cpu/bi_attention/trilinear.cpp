#include "cpu/bi_attention/trilinear.h"

namespace fastmc::FASTMC_ISA {

TrilinearWeight::TrilinearWeight(const View& weight, Scratch& scratch)
    : width_(weight.size[0] / 3), padded_width_(round_to_vectors(width_)), blocks_(new_matrix(3, width_, scratch)) {
  for (int block = 0; block < 3; ++block) read(Plane(weight).from_column(block * width_), 0, width_, blocks_[block]);
}

void TrilinearWeight::start_gradient(int64_t batch, Scratch& scratch) {
  grads_ = zero_matrix(batch, kBias * padded_width_ + 1, scratch);
}

void TrilinearWeight::write_gradient(int64_t batch, Plane weight_grad, Plane bias_grad) const {
  Scratch scratch;
  float* sums = zero_matrix(1, kBias * padded_width_ + 1, scratch).data;
  add_column_sums(grads_, batch, kBias * padded_width_ + 1, sums);
  for (int block = 0; block < 3; ++block) {
    write(weight_grad.from_column(block * width_), 0, width_, sums + block * padded_width_);
  }
  write_one(bias_grad, 0, 0, sums[kBias * padded_width_]);
}

FoldedQuery::FoldedQuery(const TrilinearWeight& weight, Matrix query, int64_t count, Scratch& scratch)
    : folded(new_matrix(count, weight.width_, scratch)),
      query_term(zero_matrix(1, count, scratch).data),
      weight_(weight),
      query_(query),
      count_(count) {
  const float *w_context = weight.blocks_[weight.kContext], *w_product = weight.blocks_[weight.kProduct];
  for (int64_t j = 0; j < count; ++j) {
    query_term[j] = dot(query[j], weight.blocks_[weight.kQuery], weight.width_);
    for (int64_t i = 0; i < weight.width_; i += kLanes) {
      store(folded[j] + i, load(query[j] + i) * load(w_product + i) + load(w_context + i));
    }
  }
}

void FoldedQuery::backward(int64_t sample, Matrix folded_grad, const float* query_term_grad) const {
  const TrilinearWeight& weight = weight_;
  float* sums = weight.grads_[sample];
  for (int64_t i = 0; i < weight.width_; i += kLanes) {
    const Vec w_query = load(weight.blocks_[weight.kQuery] + i), w_product = load(weight.blocks_[weight.kProduct] + i);
    Vec context_sum{}, query_sum{}, product_sum{};
    for (int64_t j = 0; j < count_; ++j) {
      const Vec grad = load(folded_grad[j] + i), query = load(query_[j] + i);
      context_sum += grad;
      query_sum += query_term_grad[j] * query;
      product_sum += grad * query;
      store(folded_grad[j] + i, grad * w_product + query_term_grad[j] * w_query);
    }
    store(sums + weight.kContext * weight.padded_width_ + i, context_sum);
    store(sums + weight.kQuery * weight.padded_width_ + i, query_sum);
    store(sums + weight.kProduct * weight.padded_width_ + i, product_sum);
  }
  sums[weight.kBias * weight.padded_width_] = sum_row(query_term_grad, count_);
}

}  // namespace fastmc::FASTMC_ISA
