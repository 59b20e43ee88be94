// The main loop that all the kernels share. A block loads its own rows once, and then streams the other sequence
// through shared memory in chunks, skipping those that are all padding.
#pragma once

#include "cuda/padding.cuh"

namespace fastmc::gpu {

// A chunk is up to 64 consecutive positions of the streamed sequence. Bit i of `kept` stands for position first + i.
struct Chunk {
  int first;
  uint64_t kept;
};

// Starts to load the rows that the block owns, and returns whether any of them is kept.
template <class T>
FASTMC_DEVICE bool load_own_rows(typename T::Row* tile, const Operand& tensor, const Padding& padding,
                                 TileOrigin origin) {
  constexpr int kRowsPerLoad = T::kBlockRows < 64 ? T::kBlockRows : 64;
  bool any_kept = false;
#pragma unroll 1
  for (int row = 0; row < T::kBlockRows; row += kRowsPerLoad) {
    const uint64_t kept = padding.kept_bits<kRowsPerLoad>(origin.first + row);
    load_rows<T, kRowsPerLoad>(tile + row, tensor, kept, TileOrigin{origin.batch, origin.head, origin.first + row});
    any_kept |= kept != 0;
  }
  return any_kept;
}

// For each chunk of `range` in which `positions` keeps anything, the block calls load(stage, chunk) and later
// compute(stage, chunk). `positions` is a Padding or a VisibleKeys, and `stage` is the index of the buffer to use.
//
// With two stages, the next chunk loads while the current one is computed. Loads that were started before this call
// complete before the first `compute`. The call ends with a barrier, after which shared memory is free for any use.
template <class T, class Positions, class Load, class Compute>
FASTMC_DEVICE void for_each_chunk(const Positions& positions, Range range, Load load, Compute compute) {
  const int begin = range.begin, end = range.end;
  // Returns the next chunk that has a kept position. At the end of the range, it returns one with `kept` equal to 0.
  auto next_chunk = [&](int first) {
    if (!positions.has_gaps()) {
      return Chunk{first, first < end ? positions.template bits_before_end<T::kChunkSize>(first) : 0};
    }
    uint64_t kept = 0;
#pragma unroll 1
    while (first < end && !(kept = positions.template kept_bits<T::kChunkSize>(first))) first += T::kChunkSize;
    return Chunk{first, kept};
  };
  if constexpr (T::kStages == 2) {
    // The loop starts on an empty chunk, so that its first iteration only loads.
    Chunk chunk{begin - T::kChunkSize, 0};
    int stage = 1;
#pragma unroll 1
    do {
      const Chunk next = next_chunk(chunk.first + T::kChunkSize);
      if (chunk.kept) wait_for_tiles();  // this also shows that every warp has finished with the other stage
      if (next.kept) load(stage ^ 1, next);
      if (chunk.kept) compute(stage, chunk);
      chunk = next;
      stage ^= 1;
    } while (chunk.kept);
    wait_for_tiles();
  } else {
#pragma unroll 1
    for (Chunk chunk = next_chunk(begin); chunk.kept; chunk = next_chunk(chunk.first + T::kChunkSize)) {
      load(0, chunk);
      wait_for_tiles();
      compute(0, chunk);
      __syncthreads();
    }
    wait_for_tiles();
  }
}

// The shared-memory buffers for streamed keys and values, one for each stage.
template <class T>
struct KeyValueTiles {
  typename T::Row key[T::kStages][T::kChunkSize], value[T::kStages][T::kChunkSize];

  FASTMC_DEVICE void load(const Params& params, int batch, int key_head, int stage, Chunk chunk) {
    load_rows<T, T::kChunkSize>(key[stage], params.key, chunk.kept, TileOrigin{batch, key_head, chunk.first});
    load_rows<T, T::kChunkSize>(value[stage], params.value, chunk.kept, TileOrigin{batch, key_head, chunk.first});
  }
};

}  // namespace fastmc::gpu
