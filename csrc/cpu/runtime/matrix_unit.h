// The processor's instructions for products in bfloat16, and the policy for using them.
//
// A product has 0, 1 or 3 *terms*. With 0 it is exact float32. With 1, both operands are rounded to bfloat16. With 3,
// each is split into a high and a low bfloat16 part, and only the product of the two low parts is left out. The sums
// are always float32.
#pragma once

#include <cstdint>

#include "common/calls.h"

namespace fastmc {

enum class MatrixUnit {
  kNone,
  kDotProducts,   // AVX512-BF16. It has twice the speed of float32 on AMD's processors, and half on Intel's.
  kTiles,         // AMX
  kSoftwareTiles  // the same tile code on an imitation of the instructions, for tests
};

// Whether the processor has AMX, even if we may not use it. Stock torch then has the faster bfloat16 products.
bool processor_has_tiles();

// Whether the processor has the int8 dot products of AVX512-VNNI.
bool processor_has_vnni();

// Returns the unit that the kernels use. The first call asks the system for permission to use AMX.
MatrixUnit matrix_unit();

// Makes `matrix_unit` return the processor's fastest unit if `allowed`, and otherwise none.
void allow_matrix_unit(bool allowed);

// For tests: uses `unit` at every size, until the next call of allow_matrix_unit.
void force_matrix_unit(MatrixUnit unit);

// These return the terms for the products of one call, from its sizes.
int terms_for_recurrence(Precision precision, int64_t batch, int64_t hidden_size);
int terms_for_attention(Precision precision, int64_t queries, int64_t keys);
int terms_for_similarity(Precision precision, int64_t context_length, int64_t width);
int terms_for_bi_attention(Precision precision, int64_t query_length, int64_t width);

// Whether a weight that has these sizes, and that a call multiplies by so many rows, is worth rounding.
bool repays_rounding(int64_t out_features, int64_t in_features, int64_t rows);

// Call prepare_tiles before a thread's tile instructions. A worker calls release_tiles when it is done, so that the
// system need not save 8 KB of registers whenever it switches that thread.
void prepare_tiles();
void release_tiles();

// Counts the products that have run on a forced unit, so that a test can prove that it was used.
void count_product();
int64_t counted_products();

}  // namespace fastmc

// An older toolchain cannot assemble these instructions, and then the kernels do without them.
#if defined(__x86_64__) && __has_include(<amxtileintrin.h>) || defined(__x86_64__) && __has_include(<amxintrin.h>)
#define FASTMC_ASSEMBLES_MATRIX_UNITS
#endif
