// The one argument of every kernel. attention.cpp fills it in.
#pragma once

#include <cstdint>

#include "common/calls.h"
#include "cuda/divisor.h"

namespace fastmc::gpu {

constexpr int kMaxWidth = 256;
// Positions are 32-bit, and a position plus kFar must not overflow. Offsets into tensors are 64-bit.
// A window's side is at most kMaxLength too, which hides nothing.
constexpr int kMaxLength = 1'000'000'000;
constexpr int kFar = 1 << 30;
constexpr int kMinKeysPerSplit = 256;

// A tensor [B,heads,rows,columns]. An absent one has no address and no columns.
struct Operand {
  void* data;
  int64_t stride[4];  // in elements
  int columns;
  DType dtype;
  bool vectors;  // whether its rows can move to and from a tile 16 bytes at a time
};

// Flags [B,size], lengths [B] or neither.
struct PaddingMask {
  const uint8_t* flags;
  const int64_t* lengths;
  int64_t batch_stride, flag_stride;
  int size;
};

// Where the samples of a variable-length call start, and the last one ends: int32 or int64 [samples+1].
struct Offsets {
  const void* data;
  int64_t stride;
  int longest;  // a sample's rows beyond so many are padding
  bool is_int64;
};

// A query's weights are 2^((score - row_max) * unit) * inverse_sum. Both are 0 if it sees no key.
struct alignas(8) RowStatistics {
  float row_max, inverse_sum;
};

// What the gradients of a query's scores need to know about the whole row.
struct alignas(16) RowTerms {
  RowStatistics statistics;
  float mean_grad;  // of the weights, under the weights
  uint32_t dropout_hash;
};

struct Problem {
  int heads, queries, keys;
  Divisor group;  // query heads for each key head

  // The grid, set for each launch: rows for each tile, tiles for each head, and heads for each entry of the batch.
  Divisor tile_rows, row_tiles, grid_heads;

  // Absent unless the call has variable lengths. It then has a batch of one, and no masks.
  Offsets query_offsets, key_offsets;
  int samples;

  Operand query, key, value, output, weights;
  // The call's attn_mask is one of these: key_bias if it is the same for every query.
  Operand attn_mask, key_bias;
  PaddingMask query_mask, key_mask;
  // A query sees `band_width` keys, of which the last lies `band_right` after its diagonal.
  int band_width, band_right;
  bool bottom_right;          // as in Band
  RowStatistics* statistics;  // [B,heads,L], or null if no backward pass follows

  // Scores stay unscaled where they can, and `unit` then holds the scale as well as log2(e).
  float scale, unit;
  bool scale_first;

  const int64_t* seed;      // null without dropout
  uint32_t dropout_cutoff;  // as dropout_survives takes it
  float dropout_gain;

  // Decoding
  Divisor splits, group_tiles;  // blocks for each cache, and for the queries of each group
  float* partials;              // [B,heads,L,splits,kPartialHeader+dv]

  // Backward
  Operand output_grad, weights_grad, query_grad, key_grad, value_grad, mask_grad;
  RowTerms* terms;  // [B,heads,L], or null if neither keys nor values need a gradient

  // Whether any tensor is [B,heads,L,S].
  bool has_score_tensor() const { return attn_mask.data || weights.data || weights_grad.data || mask_grad.data; }
};

// A partial result starts with its row's maximum and sum.
constexpr int kPartialHeader = 2;

}  // namespace fastmc::gpu
