// scores = context folded^T + term + bias, one sample to a task. See trilinear.h.
#include "cpu/kernels/entries.h"
#include "cpu/kernels/trilinear.h"
#include "cpu/threads.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr int64_t kBlockRows = 48;

struct Sizes {
  explicit Sizes(const TrilinearSimilarity& call)
      : batch(call.context.size[0]),
        context(call.context.size[1]),
        query(call.query.size[1]),
        width(call.query.size[2]) {}

  int workers() const { return workers_for(double(batch) * context * (query + 8) * width); }

  int64_t batch, context, query, width;
};

}  // namespace

template <>
void forward(const TrilinearSimilarity& call, const Tensors& outputs, const Tensors&) {
  Scratch shared;
  const Sizes size(call);
  const TrilinearWeight weight(call.weight, shared);
  const float bias = read_one(call.bias, 0, 0);
  parallel(size.batch, size.workers(), [&](int64_t b, Scratch& scratch) {
    const Positions columns = first_rows(size.query);
    const FoldedQuery query(weight, borrow({call.query, b}, columns, size.width, scratch), size.query, scratch);
    const Right packed_query = pack_transposed(query.folded, size.width, size.query, scratch);
    for (int64_t j = 0; j < size.query; ++j) query.term[j] += bias;
    for (int64_t first = 0; first < size.context; first += kBlockRows) {
      Scratch block;
      const Positions rows = first_rows(size.context).slice(first, kBlockRows);
      const Matrix context = borrow_exact({call.context, b}, rows, size.width, block);
      gemm_into({outputs.at[0], b}, rows, size.query, size.width, context, packed_query, {query.term, 0});
    }
  });
}

template <>
void backward(const TrilinearSimilarity& call, const Tensors&, const Tensors& grad_outputs,
              const TrilinearSimilarity& grads) {
  Scratch shared;
  const Sizes size(call);
  TrilinearWeight weight(call.weight, shared);
  weight.start_gradient(size.batch, shared);
  parallel(size.batch, size.workers(), [&](int64_t b, Scratch& scratch) {
    const Positions columns = first_rows(size.query);
    const FoldedQuery query(weight, borrow({call.query, b}, columns, size.width, scratch), size.query, scratch);
    const Matrix folded_grad = zero_matrix(size.query, size.width, scratch);
    float* term_grad = zero_matrix(1, size.query, scratch).data;
    for (int64_t first = 0; first < size.context; first += kBlockRows) {
      Scratch block;
      const Positions rows = first_rows(size.context).slice(first, kBlockRows);
      const Matrix score_grad = borrow({grad_outputs.at[0], b}, rows, size.query, block);
      const Matrix context = borrow({call.context, b}, rows, size.width, block);
      gemm_into({grads.context, b}, rows, size.width, size.query, score_grad, query.folded);
      gemm({size.query, size.width, rows.count}, transposed(score_grad), context, folded_grad, folded_grad);
      add_column_sums(score_grad, rows.count, size.query, term_grad);
    }
    query.backward(b, folded_grad, term_grad);
    write({grads.query, b}, columns, size.width, folded_grad);
  });
  weight.write_gradient(size.batch, grads.weight, grads.bias);
}

}  // namespace fastmc::FASTMC_ISA
