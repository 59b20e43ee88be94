// An attn_mask that is the same for every query, such as the padding of a Transformer's batch.
//
// A lane reads one entry for each 32 keys, where a full mask takes a whole window. The keys that it hides are
// treated as padding, so they are not loaded, and a bool mask needs nothing more than that.
#pragma once

#include "cuda/padding.cuh"

namespace fastmc::gpu {

// What the mask adds to the scores of kCount keys from `keys.first` on. `keys.head` is the queries' head.
template <class T, int kCount>
FASTMC_DEVICE LaneVector<float, kCount> read_key_bias(const Problem& problem, Place keys) {
  const Operand& mask = problem.key_bias;
  LaneVector<float, kCount> bias;
  with_mask_data<T>(mask, [&](const auto* data) {
    data += offset_of(mask, keys.batch, keys.head, 0);
    // The last key stands in for those beyond it, which are hidden in any case.
    bias.fill([&](int key) { return value_of(data[times(min(keys.first + key, problem.keys - 1), mask.stride[3])]); });
  });
  return bias;
}

// The keys that neither the padding nor such a mask hides from one head. It answers `stream` as a Padding does.
template <class T>
struct VisibleKeys {
  const Problem& problem;
  const Padding& padding;
  int batch, head;

  FASTMC_DEVICE bool has_gaps() const { return padding.has_gaps() || problem.key_bias.data; }

  template <int kCount>
  FASTMC_DEVICE uint64_t before_end(int first) const {
    return padding.before_end<kCount>(first);
  }

  template <int kCount>
  FASTMC_DEVICE uint64_t bits(int first) const {
    const uint64_t kept = padding.bits<kCount>(first);
    if (!problem.key_bias.data) return kept;
    const auto bias = read_key_bias<T, kCount>(problem, {batch, head, first});
    return kept & bias.ballot([](float value) { return value != -INFINITY; });
  }
};

}  // namespace fastmc::gpu
