// Dropout, fused with an optional ReLU before it and an optional residual after it. With m the mask of
// common/dropout.h, scaled by 1 / (1 - p):
//
//   Forward    output = residual + m * relu(input)
//   Backward   d input = m * d output, or 0 where the ReLU's input is at most 0
//              d residual = d output
//
// Backward recomputes the mask, so nothing is saved. A task takes enough rows to make about kTaskElements elements.
#include "common/dropout.h"

#include "cpu/entries.h"
#include "cpu/runtime/threads.h"
#include "cpu/vector/rows.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr int64_t kTaskElements = 8192;
constexpr double kWorkPerElement = 24;  // an element takes as long as this many multiply-adds in a product

// Generates the scaled mask: 1 / (1 - p) where an entry survives, and 0 where it is dropped.
class ScaledMask {
 public:
  ScaledMask(const Dropout& call, int64_t width, Scratch& scratch)
      : gain_(dropout_gain(call.dropout_p)),
        seed_(static_cast<const int64_t*>(call.seed.data)),
        threshold_(int32_t(dropout_threshold(call.dropout_p))),
        column_keys_(scratch.allocate<int32_t>(round_to_vectors(width))) {
    for (int64_t i = 0; i < round_to_vectors(width); ++i) column_keys_[i] = int32_t(dropout_column_key(seed_, i));
  }

  uint32_t row_key(int64_t row) const { return dropout_row_key(seed_, row); }

  FASTMC_INLINE Vec at(uint32_t row_key, int64_t column) const {
    return Ints(dropout_bits(UInts(load(column_keys_ + column)), row_key)) >= threshold_ ? splat(gain_) : Vec{};
  }

 private:
  const float gain_;
  const int64_t* const seed_;
  const int32_t threshold_;
  int32_t* const column_keys_;
};

// result = combine(mask, first, second), a vector at a time. An absent operand reads as zeros. If `first_copy` is
// present, `first` is also copied to it.
template <class Combine>
void map_rows(const Dropout& call, const View& first, const View& second, const View& result, const View& first_copy,
              Combine combine) {
  const int64_t rows = call.input.size[0], width = call.input.size[1];
  if (rows == 0 || width == 0) return;
  Scratch shared_scratch;
  const ScaledMask shared_mask(call, width, shared_scratch);
  const int64_t task_rows = ceil_div(kTaskElements, width);
  parallel(ceil_div(rows, task_rows), workers_for(kWorkPerElement * rows * width), [&](int64_t task, Scratch& scratch) {
    const ScaledMask mask = shared_mask;
    const Positions row_range = first_rows(rows).slice(task * task_rows, task_rows);
    const Matrix first_values = view_or_copy(first, row_range, width, scratch);
    const Matrix second_values = second.present() ? view_or_copy(second, row_range, width, scratch)
                                                  : Matrix{zero_matrix(1, width, scratch).data, 0};
    const Matrix result_view = view_in_place(result, row_range, width);
    const Matrix results = result_view.data ? result_view : new_matrix(row_range.count, width, scratch);
    for (int64_t r = 0; r < row_range.count; ++r) {
      const uint32_t row_key = mask.row_key(row_range[r]);
      for (int64_t i = 0, end = width; i < end; i += kLanes) {
        store(results[r] + i, combine(mask.at(row_key, i), load(first_values[r] + i), load(second_values[r] + i)));
      }
    }
    if (!result_view.data) write(result, row_range, width, results);
    write(first_copy, row_range, width, first_values);
  });
}

}  // namespace

template <>
void forward(const Dropout& call, const Tensors& outputs, const Tensors&) {
  const Vec lower_bound = splat(call.relu ? 0 : -kInfinity);
  map_rows(call, call.input, call.residual, outputs.only(), View(),
           [=](Vec mask, Vec x, Vec residual) { return mask * max(lower_bound, x) + residual; });
}

template <>
void backward(const Dropout& call, const Tensors&, const Tensors& grad_outputs, const Dropout& grads) {
  const bool relu = call.relu;
  map_rows(call, grad_outputs.only(), relu ? call.input : View(), grads.input, grads.residual,
           [=](Vec mask, Vec grad, Vec x) { return relu ? (x <= 0 ? Vec{} : mask * grad) : mask * grad; });
}

}  // namespace fastmc::FASTMC_ISA
