// The trilinear similarity matrix of a context C and a query, with `folded` and `query_term` as trilinear.h defines
// them.
//
//   Forward    S = C folded^T + query_term + bias
//   Backward   dC = dS folded,   d folded = dS^T C,   d query_term = the column sums of dS
//
// A task takes one sample, kBlockRows context rows at a time.
#include "cpu/bi_attention/trilinear.h"
#include "cpu/entries.h"
#include "cpu/matmul/multiplier.h"
#include "cpu/runtime/matrix_unit.h"
#include "cpu/runtime/threads.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr int64_t kBlockRows = 48;

struct Sizes {
  explicit Sizes(const TrilinearSimilarity& call)
      : batch(call.context.size[0]),
        context(call.context.size[1]),
        query(call.query.size[1]),
        width(call.query.size[2]),
        multiplier(terms_for_similarity(call.precision, context, width)) {}

  int workers() const { return workers_for(double(batch) * context * (query + 8) * width); }

  int64_t batch, context, query, width;
  Multiplier multiplier;
};

}  // namespace

template <>
void forward(const TrilinearSimilarity& call, const Tensors& outputs, const Tensors&) {
  Scratch shared_scratch;
  const Sizes size(call);
  const TrilinearWeight weight(call.weight, shared_scratch);
  const float bias = read_one(call.bias, 0, 0);
  parallel(size.batch, size.workers(), [&](int64_t b, Scratch& scratch) {
    const Positions columns = first_rows(size.query);
    const FoldedQuery query(weight, view_or_copy({call.query, b}, columns, size.width, scratch), size.query, scratch);
    const Matrix folded = size.multiplier.right_transposed(query.folded, columns, size.width, scratch);
    for (int64_t j = 0; j < size.query; ++j) query.query_term[j] += bias;
    for (int64_t first = 0; first < size.context; first += kBlockRows) {
      Scratch block_scratch;
      const Positions rows = first_rows(size.context).slice(first, kBlockRows);
      const Plane output(outputs.only(), b);
      const Matrix in_place = view_in_place(output, rows, size.query);
      const Matrix scores = in_place.data ? in_place : new_matrix(rows.count, size.query, block_scratch);
      size.multiplier.multiply({rows.count, size.query, size.width},
                               size.multiplier.left({call.context, b}, rows, size.width, block_scratch), folded, scores,
                               {query.query_term, 0});
      if (!in_place.data) write(output, rows, size.query, scores);
    }
  });
}

template <>
void backward(const TrilinearSimilarity& call, const Tensors&, const Tensors& grad_outputs,
              const TrilinearSimilarity& grads) {
  Scratch shared_scratch;
  const Sizes size(call);
  TrilinearWeight weight(call.weight, shared_scratch);
  weight.start_gradient(size.batch, shared_scratch);
  parallel(size.batch, size.workers(), [&](int64_t b, Scratch& scratch) {
    const Positions columns = first_rows(size.query);
    const FoldedQuery query(weight, view_or_copy({call.query, b}, columns, size.width, scratch), size.query, scratch);
    const Matrix folded_grad = zero_matrix(size.query, size.width, scratch);
    const Matrix folded = size.multiplier.right(query.folded, size.query, size.width, scratch);
    float* query_term_grad = zero_matrix(1, size.query, scratch).data;
    for (int64_t first = 0; first < size.context; first += kBlockRows) {
      Scratch block_scratch;
      const Positions rows = first_rows(size.context).slice(first, kBlockRows);
      const Matrix score_grad = view_or_copy({grad_outputs.only(), b}, rows, size.query, block_scratch);
      const Matrix context = view_or_copy({call.context, b}, rows, size.width, block_scratch);
      size.multiplier.multiply_into({grads.context, b}, rows, size.width, size.query, score_grad, folded);
      size.multiplier.gemm({size.query, size.width, rows.count}, transposed(score_grad), context, folded_grad,
                           folded_grad);
      add_column_sums(score_grad, rows.count, size.query, query_term_grad);
    }
    query.backward(b, folded_grad, query_term_grad);
    write({grads.query, b}, columns, size.width, folded_grad);
  });
  weight.write_gradient(size.batch, grads.weight, grads.bias);
}

}  // namespace fastmc::FASTMC_ISA
