// y = x W^T + b and its gradients, for weights that one call applies many times from several threads.
#pragma once

#include "cpu/kernels/gemm.h"

namespace fastmc::FASTMC_ISA {

class Linear {
 public:
  Linear() = default;
  // `total_rows` is how many rows the whole call has. An absent bias is zeros.
  Linear(const View& weight, const View& bias, int64_t total_rows, Scratch& scratch);

  // to = from W^T + addend, where the addend may be `bias`.
  void apply(int64_t rows, Matrix from, Matrix to, Matrix addend) const;

  Matrix bias;  // one row, repeated

 private:
  Plane weight_;
  int64_t outputs_, inputs_;
  Right packed_;
};

// Each part of a call sums the weight's gradient on its own, and the parts are then added in order.
class LinearBackward {
 public:
  LinearBackward() = default;
  LinearBackward(const View& weight, const View& weight_grad, const View& bias_grad, int64_t total_rows, int64_t parts,
                 Scratch& scratch);

  // On the part's own thread, before it accumulates.
  void start(int64_t part) const;

  // Adds the share of some rows, given their x and the gradient of their y.
  void accumulate(int64_t part, int64_t rows, Matrix inputs, Matrix grads) const;

  // to = grads W + addend: the gradient of x.
  void to_inputs(int64_t rows, Matrix grads, Matrix to, Matrix addend) const {
    gemm({rows, inputs_, outputs_}, grads, weight_, to, addend);
  }

  void write_gradients() const;

 private:
  // Both are [inputs + 1, outputs], since the long dimension wastes fewer lanes. The last row is the bias's.
  struct alignas(64) Sums {
    Matrix recent, earlier;  // apart, so that small terms are not lost against a large total
    int64_t recent_rows;
    bool has_earlier;
  };

  void clear(Matrix sums) const;

  Right weight_;
  int64_t outputs_, inputs_, parts_;
  Plane weight_grad_, bias_grad_;
  int64_t summed_inputs_;  // 0 if the weight needs no gradient
  Sums* sums_;             // by part
};

}  // namespace fastmc::FASTMC_ISA
