// y = x W^T + b and its gradients, for weights that one call applies many times from several threads.
//
// A weight is packed or read in place, as division.h advises. On a team's leader, each product is shared out.
#pragma once

#include "cpu/division.h"
#include "cpu/kernels/gemm.h"

namespace fastmc::FASTMC_ISA {

// A `turn` counts a weight's products. Odd turns go through the weight backwards. If it does not fit the cache,
// a product then starts on the part that the last one left there. The results are the same either way.

class Linear {
 public:
  Linear() = default;
  // An absent bias is zeros.
  Linear(const View& weight, const View& bias, const WeightUse& use, Scratch& scratch);

  // to = from W^T + addend, where the addend may be `bias`.
  void apply(int64_t rows, Matrix from, Matrix to, Matrix addend, int64_t turn = 0) const;

  Matrix bias;  // one row, repeated

 private:
  Plane weight_;
  int64_t outputs_, inputs_;
  bool weight_is_left_;  // It is settled for the whole call, so that no result depends on how the rows are divided.
  Right packed_;
};

class LinearBackward {
 public:
  LinearBackward() = default;
  LinearBackward(const View& weight, const View& weight_grad, const View& bias_grad, const WeightUse& use,
                 int64_t parts, Scratch& scratch);

  // On the part's own thread, before it accumulates.
  void start(int64_t part) const;

  // Adds the share of some rows, given their x and the gradient of their y.
  void accumulate(int64_t part, int64_t rows, Matrix inputs, Matrix grads) const;

  // to = grads W + addend: the gradient of x.
  void to_inputs(int64_t rows, Matrix grads, Matrix to, Matrix addend, int64_t turn = 0) const;

  void write_gradients() const;

 private:
  // Each part of a call sums the weight's gradient on its own, and the parts are then added in order.
  // Both are [inputs + 1, outputs], since the long dimension wastes fewer lanes. The last row is the bias's.
  struct alignas(64) Sums {
    Matrix recent, earlier;  // apart, so that small terms are not lost against a large total
    int64_t recent_rows;
    bool has_earlier;
  };

  void clear(Matrix sums) const;
  void write_directly(int64_t rows, Matrix inputs, Matrix grads, bool adds) const;

  Right weight_;
  int64_t outputs_, inputs_, parts_;
  Plane weight_grad_, bias_grad_;
  bool is_direct_;         // whether the one part writes the weight's gradient itself, with no sums to clear or add
  int64_t summed_inputs_;  // 0 if the sums hold the bias's gradient alone
  Sums* sums_;             // by part
};

}  // namespace fastmc::FASTMC_ISA
