// Matrix products that read their right operand in place, as rows of a tensor in any floating dtype: a layer's weight,
// or a cache of keys and values.
#pragma once

#include "cpu/matmul/gemm.h"

namespace fastmc::FASTMC_ISA {

// result[r][c] = left[r] . right[rows[c]] + addend[r][c], computed as dot products. With few left rows, this costs less
// than transposing the right operand. An entry's bits do not depend on the other rows or columns.
void dot_rows(const GemmShape& shape, Matrix left, const Plane& right, const Positions& rows, Matrix result,
              Matrix addend = {});

// sums[r] += the sum over k of weights[r][k] * right[rows[k]], for few rows of weights.
void add_weighted_rows(const GemmShape& shape, Matrix weights, const Plane& right, const Positions& rows, Matrix sums);

}  // namespace fastmc::FASTMC_ISA
