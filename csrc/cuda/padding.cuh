// Works out which positions of a sample are kept, and which of them the sliding window and the causal mask leave
// visible.
//
// Each warp computes this for itself and gets the same answer, so the block agrees without a barrier.
#pragma once

#include "cuda/scheduler.cuh"

namespace fastmc::gpu {

// One sample's padding mask. The whole warp must call the constructor and `kept_bits` together.
class Padding {
 public:
  FASTMC_DEVICE Padding(const PaddingMask& mask, int batch, Range rows)
      : mask_(mask), batch_(batch), begin_(rows.begin), end_(rows.end) {
    if (mask.lengths) {
      const int64_t length = mask.lengths[multiply_64(batch, mask.batch_stride)];
      end_ = length < 0 ? 0 : length < mask.size ? int(length) : mask.size;
    } else if (mask.flags) {
      end_ = find_end();
    }
  }

  // Returns the sample's first position. The other methods must not be given an earlier one.
  FASTMC_DEVICE int begin() const { return begin_; }

  // Returns one past the last kept position.
  FASTMC_DEVICE int end() const { return end_; }

  FASTMC_DEVICE bool keeps(int position) const { return position < end_ && (!mask_.flags || flag(position)); }

  // Returns a mask whose bit i tells whether position first + i is kept.
  template <int kCount>
  FASTMC_DEVICE uint64_t kept_bits(int first) const {
    if (!mask_.flags) return bits_before_end<kCount>(first);
    LaneVector<uint32_t, kCount> flags;
    flags.fill([&](int index) { return flag(min(first + index, mask_.size - 1)); });
    return bits_before_end<kCount>(first) & flags.ballot([](uint32_t flag) { return flag != 0; });
  }

  // Returns whether any position before end() may be padding.
  FASTMC_DEVICE bool has_gaps() const { return mask_.flags; }

  // Equals kept_bits if there are no gaps, and reads no memory.
  template <int kCount>
  FASTMC_DEVICE uint64_t bits_before_end(int first) const {
    return low_bits<kCount>(end_ - first);
  }

 private:
  FASTMC_DEVICE uint8_t flag(int position) const {
    return mask_.flags[multiply_64(batch_, mask_.batch_stride) + multiply_64(position, mask_.flag_stride)];
  }

  // The warp scans the flags backwards, 128 at a time, for the last one that is set.
  FASTMC_DEVICE int find_end() const {
    constexpr int kInFlight = 4;
    int end = 0;
#pragma unroll 1
    for (int top = mask_.size; top > 0 && end == 0; top -= kInFlight * kWarpSize) {
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int position = max(top - 1 - k * kWarpSize - lane(), 0);
        end = max(end, flag(position) ? position + 1 : 0);
      }
      end = warp_max(end);
    }
    return end;
  }

  const PaddingMask& mask_;
  int batch_, begin_, end_;
};

// One sample's padding, and its band of visible scores.
struct Sample {
  Padding queries, keys;
  int band_end_offset, band_width;  // query q may see the `band_width` keys before key q + band_end_offset

  FASTMC_DEVICE Sample(const Params& params, const Tile& tile)
      : queries(params.query_mask, tile.origin.batch, tile.queries),
        keys(params.key_mask, tile.origin.batch, tile.keys),
        band_end_offset(1 + params.band_right + (params.bottom_right ? keys.end() - queries.end() : 0)),
        band_width(params.band_width) {}

  // Returns the keys that any of `count` queries from `first` on may see. `first` must lie before queries.end().
  FASTMC_DEVICE Range keys_seen_by(int first, int count) const {
    const int last = min(first + count, queries.end()) - 1;
    return {max(keys.begin(), first + band_end_offset - band_width), min(keys.end(), last + band_end_offset)};
  }

  // Returns the queries that may see any of `count` keys from `first` on. `first` must lie before keys.end().
  FASTMC_DEVICE Range queries_seeing(int first, int count) const {
    const int last = min(first + count, keys.end()) - 1;
    return {max(queries.begin(), first_query(first)), min(queries.end(), first_query(last) + band_width)};
  }

  // Returns the first of the `band_width` queries that may see `key`. It may lie before the sample.
  FASTMC_DEVICE int first_query(int key) const { return key + 1 - band_end_offset; }
};

}  // namespace fastmc::gpu
