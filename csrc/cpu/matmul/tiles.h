// Matrix products on AMX, whose registers are tiles of 16 by 16 words. strips.h describes the operands.
#pragma once

#include "cpu/matmul/strips.h"
#include "cpu/runtime/matrix_unit.h"

namespace fastmc::FASTMC_ISA {

constexpr int64_t kTileSide = 16;

enum class TileWords {
  kBFloat16,  // pairs on both sides, with float32 sums
  kInt8       // four unsigned bytes on the left and four signed ones on the right, with int32 sums
};

inline bool uses_tiles() { return matrix_unit() >= MatrixUnit::kTiles; }

// Does what multiply_strips does. The depth must be a multiple of kTileSide words, and `left` must be readable for
// kTileSide - 1 rows past its last.
void multiply_tiles(TileWords words, const GemmShape& shape, Matrix left, Matrix right, Matrix result, Matrix addend);

}  // namespace fastmc::FASTMC_ISA
