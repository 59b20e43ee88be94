// A single-threaded matrix product for operands that fit the caches.
#pragma once

#include "cpu/kernels/rows.h"
#include "cpu/team.h"

namespace fastmc::FASTMC_ISA {

// The left operand is read one element at a time, so it may have any strides.
struct Left {
  const float* data;
  int64_t row_stride, depth_stride;

  Left(Matrix matrix) : Left(matrix.data, matrix.stride, 1) {}
  Left(const float* data, int64_t row_stride, int64_t depth_stride)
      : data(data), row_stride(row_stride), depth_stride(depth_stride) {}
};

inline Left transposed(Matrix matrix) { return {matrix.data, 1, matrix.stride}; }

// The right operand: plain rows, or panels of columns that each lie together in memory.
struct Right {
  Matrix matrix;
  bool packed = false;
  int panel_multiple = 1;  // the size of the team that packed it, whose threads get equally many panels

  Right() = default;
  Right(Matrix matrix) : matrix(matrix) {}
};

struct Shape {
  int64_t rows, columns, depth;
};

// result = left * right + addend, on columns rounded up to whole vectors. The addend may be empty,
// the result itself, or one row with a stride of 0. An entry's bits do not depend on the other rows.
void gemm(const Shape& shape, Left left, const Right& right, Matrix result, Matrix addend = {});

// left * right, written to those rows of a tensor. Nothing is computed for an absent tensor.
void gemm_into(const Plane& to, const Positions& rows, int64_t columns, int64_t depth, Left left, const Right& right,
               Matrix addend = {});

// The same product for a right operand given as [columns, depth].
void gemm_by_rows(const Shape& shape, Left left, Matrix right, Matrix result, Matrix addend = {});

// One thread's share of the columns of `gemm`, for a packed right operand. `backwards` takes them last to first.
void gemm_share(const Shape& shape, Left left, const Right& right, Matrix result, Matrix addend, Share share,
                bool backwards);

// left * weight^T + addend, for a weight [columns, depth] that is read in place and enough rows to fill some vectors.
// It takes the transposed product, so that the few rows are what gets packed.
void gemm_weight_left(const Shape& shape, Matrix left, Matrix weight, Matrix result, Matrix addend);

// Some columns of `gemm`, for a large right operand from borrow_exact and few rows on the left. It goes through the
// right operand a few rows at a time, in the order of its memory.
void gemm_streamed(const Shape& shape, Left left, Matrix right, const Positions& columns, Matrix result, Matrix addend);

// left * right for rows from borrow_exact.
void gemm_exact(const Shape& shape, Left left, Matrix right, Matrix result);

// A right operand for many products, from a tensor of [depth, columns].
Right pack(const Plane& from, int64_t depth, int64_t columns, Scratch& scratch);

// The same from a tensor of [columns, depth], such as a layer's weight.
Right pack_transposed(const Plane& from, int64_t depth, int64_t columns, Scratch& scratch);

}  // namespace fastmc::FASTMC_ISA
