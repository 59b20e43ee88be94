// The counter-based dropout mask, shared by the CPU and CUDA kernels. fastmc/reference/dropout.py computes the same
// bits. The mask is a hash of the seed and an entry's coordinates, so backward recomputes it and nothing is saved.
//
// An entry survives if dropout_bits(row key, column key) >= dropout_threshold(p). For attention weights, the row is the
// flat index over batch, head and query, and the column is the key's position. Both count padding too.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FASTMC_SHARED static __host__ __device__ inline
#else
#define FASTMC_SHARED static inline  // static, so that each instruction set keeps its own copy
#endif

namespace fastmc {

// Computes dropout_mix without its last xor-shift. Word is uint32_t or a vector of them.
template <class Word>
FASTMC_SHARED Word dropout_multiply(Word x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  return (x ^ (x >> 15)) * 0x846CA68Bu;
}

// Hashes a 32-bit word. The hash is a bijection in which each input bit affects every output bit.
template <class Word>
FASTMC_SHARED Word dropout_mix(Word x) {
  x = dropout_multiply(x);
  return x ^ (x >> 16);
}

FASTMC_SHARED uint32_t dropout_row_key(const int64_t* seed, int64_t row) {
  return dropout_mix(dropout_mix(uint32_t(row) ^ uint32_t(seed[0])) + uint32_t(row >> 32));
}

FASTMC_SHARED uint32_t dropout_column_key(const int64_t* seed, int64_t column) {
  return dropout_mix(uint32_t(column) + uint32_t(seed[1]));
}

// Returns 24 uniformly distributed bits for one entry.
template <class Word>
FASTMC_SHARED Word dropout_bits(Word row_key, uint32_t column_key) {
  return dropout_mix(row_key + column_key) >> 8;
}

FASTMC_SHARED uint32_t dropout_threshold(double probability) { return uint32_t(probability * (1 << 24)); }

// Whether dropout_bits(row_key, column_key) >= threshold, in two shifts fewer. `cutoff` is threshold << 8, so the
// threshold must be below 2^24.
//
// The mix ends with x ^ (x >> 16), which changes only the low half of x. That half decides the comparison only if
// the high half equals the cutoff's, so the cutoff's high half can stand in for that of x.
FASTMC_SHARED bool dropout_survives(uint32_t row_key, uint32_t column_key, uint32_t cutoff) {
  return (dropout_multiply(row_key + column_key) ^ (cutoff >> 16)) >= cutoff;
}

// Returns 1 / (1 - p), the factor that scales the surviving entries.
FASTMC_SHARED float dropout_gain(double probability) { return probability < 1 ? float(1 / (1 - probability)) : 0.f; }

}  // namespace fastmc
