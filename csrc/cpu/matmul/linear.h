// A linear layer whose weight one call applies many times, possibly from several threads.
//
//   Forward    y = x W^T + b
//   Backward   dx = dy W,   dW = dy^T x,   db = the sum of the rows of dy
//
// The weight's format (see weight.h) is chosen once, for the whole call. When a team's leader calls these methods, the
// team shares each product by columns.
#pragma once

#include "cpu/matmul/multiplier.h"
#include "cpu/matmul/weight.h"

namespace fastmc::FASTMC_ISA {

// In both classes, `step` is the time step of a recurrent product.

class Linear {
 public:
  Linear() = default;
  // An absent bias is zeros.
  Linear(const View& weight, const View& bias, const WeightUse& use, Scratch& scratch);

  // y = x W^T + addend. Pass `bias` as the addend to apply the whole layer.
  void apply(int64_t rows, Matrix x, Matrix y, Matrix addend, int64_t step = 0) const;

  Matrix bias;  // one row, with a stride of 0

 private:
  const Weight* weight_;
  int64_t elements_;
};

// The backward pass of a Linear. The call's rows are divided into `parts`, each of which one thread takes. A part calls
// start_part once and `accumulate` for each batch of its rows. After all parts are done, write_gradients adds their
// sums in a fixed order, so the bits do not depend on the threads' timing.
class LinearBackward {
 public:
  LinearBackward() = default;
  LinearBackward(const View& weight, const View& weight_grad, const View& bias_grad, const WeightUse& use,
                 int64_t parts, Scratch& scratch);

  // Clears a part's sums. Call this on the part's own thread, which brings them into that core's cache.
  void start_part(int64_t part) const;

  // Adds the contribution of `rows` rows to the part's dW and db.
  void accumulate(int64_t part, int64_t rows, Matrix x, Matrix grad_y) const;

  // grad_x = grad_y W + addend
  void input_gradient(int64_t rows, Matrix grad_y, Matrix grad_x, Matrix addend, int64_t step = 0) const;

  void write_gradients() const;

 private:
  // One part's sums. Each matrix holds dW transposed, with db as an extra last row: [in_features + 1, out_features].
  // The outputs are the longer dimension, so putting them across the lanes wastes fewer lanes. `recent` is added to
  // `earlier` every kRecentRows rows, so that small terms are not rounded away against a large total.
  struct alignas(64) Sums {
    Matrix recent, earlier;
    int64_t recent_rows;
    bool has_earlier;
  };

  void clear(Matrix sums) const;
  void write_directly(int64_t rows, Matrix x, Matrix grad_y, bool accumulates) const;

  const Weight* weight_;
  Multiplier multiplier_;  // for dW
  int64_t out_features_, in_features_, parts_;
  Plane weight_grad_, bias_grad_;
  bool writes_directly_;     // whether a single part writes dW straight to the tensor, with no sums to clear or add
  int64_t summed_features_;  // the rows of dW^T in the sums: in_features, or 0 if they hold db alone
  Sums* sums_;               // by part
};

}  // namespace fastmc::FASTMC_ISA
