// `Params`, the single argument of every kernel, which attention.cpp fills in on the host.
//
// Shapes use B for the batch, L for the queries, S for the keys and dv for the width of a value.
#pragma once

#include <cstdint>

#include "common/calls.h"
#include "cuda/divisor.h"

namespace fastmc::gpu {

constexpr int kMaxWidth = 256;
// Positions are 32-bit, while offsets into tensors are 64-bit. Each side of a sliding window is clamped to kMaxLength
// too, which hides no key.
constexpr int kMaxLength = 1'000'000'000;
// This lies beyond every position, and can still be added to one without overflow.
constexpr int kPastEnd = 1 << 30;
// Decoding does not split the keys into parts smaller than this.
constexpr int kMinKeysPerSplit = 256;

// A tensor [B,heads,rows,columns]. An absent one has no address and no columns.
struct Operand {
  void* data;
  int64_t stride[4];  // in elements
  int columns;
  DType dtype;
  bool vectorised;  // whether its rows can move to and from a tile 16 bytes at a time
};

// A padding mask, given as bool flags [B,size] or as lengths [B]. Both pointers are null if the call has no such mask.
struct PaddingMask {
  const uint8_t* flags;
  const int64_t* lengths;
  int64_t batch_stride, flag_stride;
  int size;
};

// The cumulative sequence lengths (`cu_seq_q` or `cu_seq_k`) of a variable-length call: int32 or int64 [samples+1].
struct Offsets {
  const void* data;
  int64_t stride;
  int max_length;  // `max_q` or `max_k`; any further rows of a sample are padding
  bool is_int64;
};

// What forward saves for each query, in place of FlashAttention's logsumexp. Both fields are 0 if the query sees no
// key.
//
//   probability = 2^((score - row_max) * exp2_scale) * inverse_sum
struct alignas(8) RowStatistics {
  float row_max, inverse_sum;
};

// What the first backward kernel passes to the second for each query. Its 16 bytes are loaded by one cp.async.
struct alignas(16) BackwardStatistics {
  RowStatistics statistics;
  float delta;            // rowsum(W * dW), as defined in backward.cuh
  uint32_t dropout_hash;  // the query's part of the dropout hash
};

struct Params {
  int heads, queries, keys;
  Divisor group;  // query heads for each key head

  // The grid, which is set anew for each launch.
  Divisor tile_rows;  // rows in a tile
  Divisor tiles_per_head;
  Divisor grid_heads;  // query heads or key heads, whichever the kernel's blocks own

  // These are absent unless the call has variable lengths. Such a call has a batch of one, and no masks.
  Offsets query_offsets, key_offsets;
  int samples;

  Operand query, key, value, output, weights;
  // The call's attn_mask is stored in `key_bias` if it is the same for every query, and otherwise in `attn_mask`.
  Operand attn_mask, key_bias;
  PaddingMask query_mask, key_mask;
  // The sliding window and the causal mask together leave a diagonal band of scores. A query sees `band_width` keys, of
  // which the last lies `band_right` after the query's diagonal.
  int band_width, band_right;
  bool bottom_right;          // whether the diagonal ends at the last kept query and key
  RowStatistics* statistics;  // [B,heads,L], or null if no backward pass follows

  // Where possible, the softmax scale is folded into the exponent, which saves a multiplication for each score.
  // `exp2_scale` is then scale * log2(e). With `scale_before_max`, the scores are scaled, and it is just log2(e).
  float scale, exp2_scale;
  bool scale_before_max;

  const int64_t* seed;      // null without dropout
  uint32_t dropout_cutoff;  // as dropout_survives takes it
  float dropout_gain;       // 1 / (1 - p)

  // Decoding
  Divisor splits;       // blocks that share one sample's keys
  Divisor group_tiles;  // blocks that share the queries of one group of heads
  float* partials;      // [B,heads,L,splits,kPartialHeader+dv]

  // Backward
  Operand output_grad, weights_grad, query_grad, key_grad, value_grad, mask_grad;
  BackwardStatistics* backward_statistics;  // [B,heads,L], or null if neither keys nor values need a gradient

  // Returns whether the call has any tensor of the scores' shape, [B,heads,L,S].
  bool has_score_tensor() const { return attn_mask.data || weights.data || weights_grad.data || mask_grad.data; }
};

// A partial result (see partials.cuh) starts with two floats: the row's maximum and its sum of exponentials.
constexpr int kPartialMax = 0, kPartialSum = 1, kPartialHeader = 2;

}  // namespace fastmc::gpu
