// Matrix products at the precision that a call allows: exact, or in bfloat16 on the processor's matrix unit.
// matrix_unit.h says what the terms are.
//
// A rounded product needs its operands converted, so each is first made into a *factor*, which can serve many products.
// For an exact product, a factor is the matrix itself.
#pragma once

#include "cpu/matmul/gemm.h"

namespace fastmc::FASTMC_ISA {

class Multiplier {
 public:
  explicit Multiplier(int terms = 0);

  bool rounds() const { return terms_ > 0; }

  // These make factors. A rounded one reads nothing past the given sizes. `from` is [rows, depth] for `left`, and
  // [depth, columns] for `right`.
  LeftOperand left(LeftOperand from, int64_t rows, int64_t depth, Scratch& scratch) const;
  Matrix right(Matrix from, int64_t depth, int64_t columns, Scratch& scratch) const;

  // Makes a left factor from rows of a tensor. It is the tensor's own memory where that already has a factor's layout.
  LeftOperand left(const Plane& from, const Positions& rows, int64_t depth, Scratch& scratch) const;

  // Makes a right factor from [columns, depth]. This copies the matrix even for an exact product.
  Matrix right_transposed(const Plane& from, const Positions& columns, int64_t depth, Scratch& scratch) const;

  // These skip the start of a factor's depth. `first` must be a multiple of depth_unit().
  int64_t depth_unit() const { return depth_unit_; }
  LeftOperand left_from(LeftOperand factor, int64_t first) const;
  Matrix right_from(Matrix factor, int64_t first) const;

  // result = left * right + addend, for two factors, by the rules of `gemm`.
  void multiply(const GemmShape& shape, LeftOperand left, Matrix right, Matrix result, Matrix addend = {}) const;

  // These are the functions of gemm.h. They make the factors themselves, except for the right one of multiply_into.
  void gemm(const GemmShape& shape, LeftOperand left, Matrix right, Matrix result, Matrix addend = {}) const;
  void gemm_exact_width(const GemmShape& shape, LeftOperand left, Matrix right, Matrix result) const;
  void gemm_transposed_right(const GemmShape& shape, LeftOperand left, Matrix right, Matrix result,
                             Matrix addend = {}) const;
  void multiply_into(const Plane& to, const Positions& rows, int64_t columns, int64_t depth, LeftOperand left,
                     Matrix right, Matrix addend = {}) const;

  // The rest is for rounded factors that are built in pieces. `to` holds strips (see strips.h).
  int64_t words(int64_t depth) const { return ceil_div(depth, depth_unit_) * depth_unit_ / 2 * terms_; }
  void fill_right(Matrix from, int64_t depth, int64_t columns, Matrix to) const;
  void fill_right_transposed(const Plane& from, const Positions& columns, int64_t depth, Matrix to) const;

 private:
  int terms_;
  int64_t depth_unit_;
};

}  // namespace fastmc::FASTMC_ISA
