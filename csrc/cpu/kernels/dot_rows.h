// A product that reads its right operand in place, as rows of a tensor: a layer's weight, or a cache of keys.
#pragma once

#include "cpu/kernels/gemm.h"

namespace fastmc::FASTMC_ISA {

// result[r][c] = left[r] . right[rows[c]] + addend[r][c], as dot products. With few rows on the left, this
// costs less than transposing the right. An entry's bits do not depend on the other rows or columns.
void dot_rows(const Shape& shape, Matrix left, const Plane& right, const Positions& rows, Matrix result,
              Matrix addend = {});

}  // namespace fastmc::FASTMC_ISA
