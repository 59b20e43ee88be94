// Which positions of a sample are real, and the walk over them.
//
// Each warp works these out for itself and gets the same answer, so the block agrees without a barrier.
#pragma once

#include "cuda/tiles.cuh"

namespace fastmc::gpu {

// Up to 64 positions of the streamed sequence, with a bit for each that is kept.
struct Step {
  int first;
  uint64_t kept;
};

// One sample's padding mask. Only `keeps` may be called by less than a whole warp.
class Padding {
 public:
  FASTMC_DEVICE Padding(const PaddingMask& mask, int batch, Range rows)
      : mask_(mask), batch_(batch), begin_(rows.begin), end_(rows.end) {
    if (mask.lengths) {
      const int64_t length = mask.lengths[times(batch, mask.batch_stride)];
      end_ = length < 0 ? 0 : length < mask.size ? int(length) : mask.size;
    } else if (mask.flags) {
      end_ = find_end();
    }
  }

  // The sample's first position. No earlier one may be asked about.
  FASTMC_DEVICE int begin() const { return begin_; }

  // One past the last kept position.
  FASTMC_DEVICE int end() const { return end_; }

  FASTMC_DEVICE bool keeps(int position) const { return position < end_ && (!mask_.flags || flag(position)); }

  // Bit i tells whether position first + i is kept.
  template <int kCount>
  FASTMC_DEVICE uint64_t bits(int first) const {
    if (!mask_.flags) return before_end<kCount>(first);
    LaneVector<uint32_t, kCount> flags;
    flags.fill([&](int index) { return flag(min(first + index, mask_.size - 1)); });
    return before_end<kCount>(first) & flags.ballot([](uint32_t flag) { return flag != 0; });
  }

  // Whether a position before the end may be padding.
  FASTMC_DEVICE bool has_gaps() const { return mask_.flags; }

  template <int kCount>
  FASTMC_DEVICE uint64_t before_end(int first) const {
    return low_bits<kCount>(end_ - first);
  }

 private:
  FASTMC_DEVICE uint8_t flag(int position) const {
    return mask_.flags[times(batch_, mask_.batch_stride) + times(position, mask_.flag_stride)];
  }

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

struct Sample {
  Padding queries, keys;
  int reach, band_width;  // query q may see the `band_width` keys before q + reach

  FASTMC_DEVICE Sample(const Problem& problem, const Tile& tile)
      : queries(problem.query_mask, tile.place.batch, tile.queries),
        keys(problem.key_mask, tile.place.batch, tile.keys),
        reach(1 + problem.band_right + (problem.bottom_right ? keys.end() - queries.end() : 0)),
        band_width(problem.band_width) {}

  // The keys that any of `count` queries may see. The first of them must lie before the queries' end.
  FASTMC_DEVICE Range keys_seen_by(int first, int count) const {
    const int last = min(first + count, queries.end()) - 1;
    return {max(keys.begin(), first + reach - band_width), min(keys.end(), last + reach)};
  }

  // The same for the queries that may see any of `count` keys.
  FASTMC_DEVICE Range queries_seeing(int first, int count) const {
    const int last = min(first + count, keys.end()) - 1;
    return {max(queries.begin(), first_query(first)), min(queries.end(), first_query(last) + band_width)};
  }

  // The first of the `band_width` queries that may see `key`. It may lie before the sample.
  FASTMC_DEVICE int first_query(int key) const { return key + 1 - reach; }
};

// Starts to load the rows that the block owns, and tells whether any of them is kept.
template <class T>
FASTMC_DEVICE bool load_own_rows(typename T::Row* tile, const Operand& tensor, const Padding& padding, Place place) {
  constexpr int kPart = T::kRows < 64 ? T::kRows : 64;
  bool any = false;
#pragma unroll 1
  for (int row = 0; row < T::kRows; row += kPart) {
    const uint64_t kept = padding.bits<kPart>(place.first + row);
    load_rows<T, kPart>(tile + row, tensor, kept, Place{place.batch, place.head, place.first + row});
    any |= kept != 0;
  }
  return any;
}

// The block calls load(stage, step) and then visit(stage, step) for each step of `range` in which
// `positions`, such as a Padding, keeps any. With two stages, a step loads while the one before is visited. Loads
// that were started earlier land before the first visit, and on return shared memory is free for any use.
template <class T, class Positions, class Load, class Visit>
FASTMC_DEVICE void stream(const Positions& positions, Range range, Load load, Visit visit) {
  const int begin = range.begin, end = range.end;
  auto seek = [&](int first) {
    if (!positions.has_gaps()) return Step{first, first < end ? positions.template before_end<T::kStep>(first) : 0};
    uint64_t kept = 0;
#pragma unroll 1
    while (first < end && !(kept = positions.template bits<T::kStep>(first))) first += T::kStep;
    return Step{first, kept};
  };
  if constexpr (T::kStages == 2) {
    Step step{begin - T::kStep, 0};
    int stage = 1;
#pragma unroll 1
    do {
      const Step next = seek(step.first + T::kStep);
      if (step.kept) wait_for_tiles();  // and every warp has left the other stage
      if (next.kept) load(stage ^ 1, next);
      if (step.kept) visit(stage, step);
      step = next;
      stage ^= 1;
    } while (step.kept);
    wait_for_tiles();
  } else {
#pragma unroll 1
    for (Step step = seek(begin); step.kept; step = seek(step.first + T::kStep)) {
      load(0, step);
      wait_for_tiles();
      visit(0, step);
      __syncthreads();
    }
    wait_for_tiles();
  }
}

// The stages of streamed keys and values.
template <class T>
struct KeyValueTiles {
  typename T::Row key[T::kStages][T::kStep], value[T::kStages][T::kStep];

  FASTMC_DEVICE void load(const Problem& problem, int batch, int key_head, int stage, Step step) {
    load_rows<T, T::kStep>(key[stage], problem.key, step.kept, Place{batch, key_head, step.first});
    load_rows<T, T::kStep>(value[stage], problem.value, step.kept, Place{batch, key_head, step.first});
  }
};

}  // namespace fastmc::gpu
