// Matrix products in float32, for operands that mostly fit the caches. Each product runs on the calling thread.
//
// `gemm` is the general one. The others adapt it to an operand's layout:
//
//   Function               Right operand                     Use
//   gemm, gemm_into        [depth, columns], or packed       the general case; gemm_into writes to a tensor
//   gemm_share             packed                            one thread's columns of a product that a team shares
//   gemm_exact_width       [depth, columns], in place        rows that must not be read past their width
//   gemm_streamed          [depth, columns], in place        a large weight and few left rows
//   gemm_transposed_right  [columns, depth]                  an operand that is used once
//   gemm_weight_left       [columns, depth], in place        a weight, and enough left rows to fill vectors
//   dot_rows (dot_rows.h)  [columns, depth], in place        a weight or keys, and very few left rows
#pragma once

#include "cpu/runtime/team.h"
#include "cpu/vector/rows.h"

namespace fastmc::FASTMC_ISA {

// The left operand is read one element at a time, so it may have any strides.
struct LeftOperand {
  const float* data;
  int64_t row_stride, depth_stride;

  LeftOperand(Matrix matrix = {}) : LeftOperand(matrix.data, matrix.stride, 1) {}
  LeftOperand(const float* data, int64_t row_stride, int64_t depth_stride)
      : data(data), row_stride(row_stride), depth_stride(depth_stride) {}

  LeftOperand from_row(int64_t row) const { return {data + row * row_stride, row_stride, depth_stride}; }
};

inline LeftOperand transposed(Matrix matrix) { return {matrix.data, 1, matrix.stride}; }

// The right operand is either a row-major matrix or packed: cut into panels of columns, each contiguous in memory.
struct RightOperand {
  Matrix matrix;
  bool packed = false;
  int panel_multiple = 1;  // the size of the team that packed it, so that its threads get equally many panels

  RightOperand() = default;
  RightOperand(Matrix matrix) : matrix(matrix) {}
};

// The result is [rows, columns], and `depth` is the dimension that is summed over: M, N and K in BLAS.
struct GemmShape {
  int64_t rows, columns, depth;
};

// Requests a register tile's part of the result while its sums are computed, if the result's rows are so long that the
// hardware would not foresee the next one.
template <int kRows, int kVectors>
FASTMC_INLINE void prefetch_distant_rows(Matrix result) {
  if (kRows <= 2 || result.stride < 512) return;
  FASTMC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FASTMC_UNROLL
    for (int i = 0; i < kVectors * kLanes; i += 16) __builtin_prefetch(result[r] + i, 1, 3);
  }
}

// result = left * right + addend, with the columns rounded up to whole vectors. The addend may be empty, the result
// itself, or one row with a stride of 0. An entry's bits do not depend on the other rows of the product.
void gemm(const GemmShape& shape, LeftOperand left, const RightOperand& right, Matrix result, Matrix addend = {});

// Writes left * right + addend to the given rows of a tensor. Nothing is computed for an absent tensor.
void gemm_into(const Plane& to, const Positions& rows, int64_t columns, int64_t depth, LeftOperand left,
               const RightOperand& right, Matrix addend = {});

// result = left * right^T + addend, for a right operand of [columns, depth].
void gemm_transposed_right(const GemmShape& shape, LeftOperand left, Matrix right, Matrix result, Matrix addend = {});

// Computes one thread's share of the columns of `gemm`, for a packed right operand. With `backwards`, an operand that
// exceeds the cache is taken from its last panel to its first.
void gemm_share(const GemmShape& shape, LeftOperand left, const RightOperand& right, Matrix result, Matrix addend,
                Share share, bool backwards);

// result = left * weight^T + addend, for a weight [columns, depth] that is read in place. It computes the transpose,
// weight * left^T, so that only the small `left` is copied. The rows of `left` become lanes, so they should fill them.
void gemm_weight_left(const GemmShape& shape, Matrix left, Matrix weight, Matrix result, Matrix addend);

// Computes the given columns of `gemm`, for few left rows and a large right operand from view_or_copy_exact. It reads
// the right operand a few rows at a time, in memory order.
void gemm_streamed(const GemmShape& shape, LeftOperand left, Matrix right, const Positions& columns, Matrix result,
                   Matrix addend);

// result = left * right, for a right operand from view_or_copy_exact.
void gemm_exact_width(const GemmShape& shape, LeftOperand left, Matrix right, Matrix result);

// Packs a tensor of [depth, columns] as the right operand of many products.
RightOperand pack(const Plane& from, int64_t depth, int64_t columns, Scratch& scratch);

// Packs the transpose of a tensor of [columns, depth], such as a layer's weight.
RightOperand pack_transposed(const Plane& from, int64_t depth, int64_t columns, Scratch& scratch);

}  // namespace fastmc::FASTMC_ISA
