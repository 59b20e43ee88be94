// output = residual + dropout(relu(input)), in one pass. The mask is that of common/dropout.h, so backward computes it
// again.
#include "common/dropout.h"

#include "cpu/kernels/entries.h"
#include "cpu/kernels/rows.h"
#include "cpu/threads.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr int64_t kTaskElements = 8192;
constexpr double kWorkPerElement = 24;  // in multiply-adds of a product that would take as long

// What each entry of a row is multiplied by: the survivors' gain, or 0.
class Factors {
 public:
  Factors(const Dropout& call, int64_t width, Scratch& scratch)
      : gain_(dropout_gain(call.dropout_p)),
        seed_(static_cast<const int64_t*>(call.seed.data)),
        threshold_(int32_t(dropout_threshold(call.dropout_p))),
        column_keys_(scratch.take<int32_t>(whole_vectors(width))) {
    for (int64_t i = 0; i < whole_vectors(width); ++i) column_keys_[i] = int32_t(dropout_column_key(seed_, i));
  }

  uint32_t row_key(int64_t row) const { return dropout_row_key(seed_, row); }

  FASTMC_INLINE Vec at(uint32_t row_key, int64_t column) const {
    return Ints(dropout_bits(Words(load(column_keys_ + column)), row_key)) >= threshold_ ? splat(gain_) : Vec{};
  }

 private:
  const float gain_;
  const int64_t* const seed_;
  const int32_t threshold_;
  int32_t* const column_keys_;
};

// result = combine(factors, first, second), a vector at a time. An absent operand reads as zeros.
// `copy`, if present, gets `first` as it is.
template <class Combine>
void map_rows(const Dropout& call, const View& first, const View& second, const View& result, const View& copy,
              Combine combine) {
  const int64_t rows = call.input.size[0], width = call.input.size[1];
  if (rows == 0 || width == 0) return;
  Scratch shared;
  const Factors shared_factors(call, width, shared);
  const int64_t task_rows = ceil_div(kTaskElements, width);
  parallel(ceil_div(rows, task_rows), workers_for(kWorkPerElement * rows * width), [&](int64_t task, Scratch& scratch) {
    const Factors factors = shared_factors;
    const Positions own = first_rows(rows).slice(task * task_rows, task_rows);
    const Matrix firsts = borrow(first, own, width, scratch);
    const Matrix seconds =
        second.present() ? borrow(second, own, width, scratch) : Matrix{zero_matrix(1, width, scratch).data, 0};
    const Matrix direct = in_place(result, own, width);
    const Matrix results = direct.data ? direct : new_matrix(own.count, width, scratch);
    for (int64_t r = 0; r < own.count; ++r) {
      const uint32_t row_key = factors.row_key(own[r]);
      for (int64_t i = 0, end = width; i < end; i += kLanes) {
        store(results[r] + i, combine(factors.at(row_key, i), load(firsts[r] + i), load(seconds[r] + i)));
      }
    }
    if (!direct.data) write(result, own, width, results);
    write(copy, own, width, firsts);
  });
}

}  // namespace

template <>
void forward(const Dropout& call, const Tensors& outputs, const Tensors&) {
  const Vec floor = splat(call.relu ? 0 : -kInfinity);
  map_rows(call, call.input, call.residual, outputs.at[0], View(),
           [=](Vec factor, Vec x, Vec residual) { return factor * max(floor, x) + residual; });
}

template <>
void backward(const Dropout& call, const Tensors&, const Tensors& output_grads, const Dropout& grads) {
  const bool relu = call.relu;
  map_rows(call, output_grads.at[0], relu ? call.input : View(), grads.input, grads.residual,
           [=](Vec factor, Vec grad, Vec x) { return relu ? (x <= 0 ? Vec{} : factor * grad) : factor * grad; });
}

}  // namespace fastmc::FASTMC_ISA
