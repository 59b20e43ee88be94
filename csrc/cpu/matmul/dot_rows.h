// A matrix product that reads its right operand in place, as rows of a tensor: a layer's weight, or a cache of keys.
#pragma once

#include "cpu/matmul/gemm.h"

namespace fastmc::FASTMC_ISA {

// result[r][c] = left[r] . right[rows[c]] + addend[r][c], computed as dot products. With few left rows, this costs less
// than transposing the right operand. An entry's bits do not depend on the other rows or columns.
void dot_rows(const GemmShape& shape, Matrix left, const Plane& right, const Positions& rows, Matrix result,
              Matrix addend = {});

}  // namespace fastmc::FASTMC_ISA
