#include "cpu/kernels/linear.h"

namespace fastmc::FASTMC_ISA {
namespace {

// So few rows, as in one step of a decoder, do not repay packing the weight.
constexpr int64_t kFewRows = 4;
constexpr int64_t kRecentRows = 2048;

}  // namespace

Linear::Linear(const View& weight, const View& bias, int64_t total_rows, Scratch& scratch)
    : bias{gather(bias, first_rows(1), weight.size[0], scratch).data, 0},
      weight_(weight),
      outputs_(weight.size[0]),
      inputs_(weight.size[1]),
      packed_(total_rows <= kFewRows ? Right() : pack_transposed(weight, inputs_, outputs_, scratch)) {}

void Linear::apply(int64_t rows, Matrix from, Matrix to, Matrix addend) const {
  const Shape shape{rows, outputs_, inputs_};
  packed_.packed ? gemm(shape, from, packed_, to, addend)
                 : dot_rows(shape, from, weight_, first_rows(outputs_), to, addend);
}

LinearBackward::LinearBackward(const View& weight, const View& weight_grad, const View& bias_grad, int64_t total_rows,
                               int64_t parts, Scratch& scratch)
    : outputs_(weight.size[0]),
      inputs_(weight.size[1]),
      parts_(parts),
      weight_grad_(weight_grad),
      bias_grad_(bias_grad),
      summed_inputs_(weight_grad_ ? inputs_ : 0),
      sums_(scratch.take<Sums>(parts)) {
  weight_ = total_rows <= kFewRows ? Right(borrow(weight, first_rows(outputs_), inputs_, scratch))
                                   : pack(weight, outputs_, inputs_, scratch);
  const auto new_sums = [&] { return new_matrix(summed_inputs_ + 1, outputs_, scratch); };
  for (int64_t part = 0; part < parts; ++part) {
    sums_[part] = {new_sums(), total_rows > kRecentRows ? new_sums() : Matrix{}, 0, false};
  }
}

void LinearBackward::clear(Matrix sums) const { write_zeros(sums, first_rows(summed_inputs_ + 1), sums.stride); }

void LinearBackward::start(int64_t part) const { clear(sums_[part].recent); }

void LinearBackward::accumulate(int64_t part, int64_t rows, Matrix inputs, Matrix grads) const {
  Sums& sums = sums_[part];
  if (sums.recent_rows >= kRecentRows && sums.earlier.data) {
    if (sums.has_earlier) {
      add(sums.earlier, sums.recent, summed_inputs_ + 1, outputs_);
    } else {
      std::swap(sums.earlier, sums.recent);
    }
    clear(sums.recent);
    sums.recent_rows = 0;
    sums.has_earlier = true;
  }
  sums.recent_rows += rows;
  gemm({summed_inputs_, outputs_, rows}, transposed(inputs), grads, sums.recent, sums.recent);
  if (bias_grad_) add_column_sums(grads, rows, outputs_, sums.recent[summed_inputs_]);
}

void LinearBackward::write_gradients() const {
  Scratch scratch;
  Matrix* terms = scratch.take<Matrix>(2 * parts_);
  int64_t count = 0;
  for (int64_t part = 0; part < parts_; ++part) {
    terms[count++] = sums_[part].recent;
    if (sums_[part].has_earlier) terms[count++] = sums_[part].earlier;
  }
  write_transposed_sum(weight_grad_, outputs_, inputs_, terms, count);
  const Matrix bias = terms[0].from_row(summed_inputs_);
  for (int64_t i = 1; i < count; ++i) add(bias, terms[i].from_row(summed_inputs_), 1, outputs_);
  write(bias_grad_, 0, outputs_, bias.data);
}

}  // namespace fastmc::FASTMC_ISA
