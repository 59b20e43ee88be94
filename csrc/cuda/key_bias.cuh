// The fast path for an attn_mask that is the same for every query, such as the padding mask of a Transformer's batch.
//
// Each lane reads one entry for every 32 keys, whereas a full mask needs a whole tile. The keys that the mask hides are
// treated as padding, so they are not loaded. A bool mask needs no other work.
#pragma once

#include "cuda/main_loop.cuh"

namespace fastmc::gpu {

// Returns the bias for kCount keys from `keys.first` on. `keys.head` is the query head.
template <class T, int kCount>
FASTMC_DEVICE LaneVector<float, kCount> read_key_bias(const Params& params, TileOrigin keys) {
  const Operand& mask = params.key_bias;
  LaneVector<float, kCount> bias;
  dispatch_mask_dtype<T>(mask, [&](const auto* data) {
    data += offset_of(mask, keys.batch, keys.head, 0);
    // Positions beyond the last key read that key's entry, to stay in bounds. Their scores are hidden in any case.
    bias.fill(
        [&](int key) { return to_float(data[multiply_64(min(keys.first + key, params.keys - 1), mask.stride[3])]); });
  });
  return bias;
}

// The keys that neither the padding nor the key_bias hides from one head. It offers for_each_chunk the same interface
// as a Padding.
template <class T>
struct VisibleKeys {
  const Params& params;
  const Padding& padding;
  int batch, head;

  FASTMC_DEVICE bool has_gaps() const { return padding.has_gaps() || params.key_bias.data; }

  template <int kCount>
  FASTMC_DEVICE uint64_t bits_before_end(int first) const {
    return padding.bits_before_end<kCount>(first);
  }

  template <int kCount>
  FASTMC_DEVICE uint64_t kept_bits(int first) const {
    const uint64_t kept = padding.kept_bits<kCount>(first);
    if (!params.key_bias.data) return kept;
    const auto bias = read_key_bias<T, kCount>(params, {batch, head, first});
    return kept & bias.ballot([](float value) { return value != -INFINITY; });
  }
};

}  // namespace fastmc::gpu
