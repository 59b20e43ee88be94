// Which rows a block owns, and which sample they belong to.
//
// A variable-length call is a batch of one, in which positions count through the rows of all the samples. Each sample
// starts a new tile, so nothing in one sample, not even a NaN, can reach another.
#pragma once

#include "cuda/memory.cuh"

namespace fastmc::gpu {

struct Range {
  int begin, end;

  FASTMC_DEVICE bool holds(int position) const { return begin <= position && position < end; }
};

struct Tile {
  Place place;
  int end;              // of the sample's rows, padding included. A block that starts there has nothing to do.
  Range queries, keys;  // of the sample, before any padding mask
};

FASTMC_DEVICE int read_offset(const Offsets& offsets, int index, Range limits) {
  const int64_t at = times(index, offsets.stride);
  const int64_t offset =
      offsets.is_int64 ? static_cast<const int64_t*>(offsets.data)[at] : static_cast<const int32_t*>(offsets.data)[at];
  return offset < limits.begin ? limits.begin : offset < limits.end ? int(offset) : limits.end;
}

// Finds a tile of a variable-length call by bisecting the offsets.
//
// The offsets cut the rows into parts: those before the first sample, each sample, and those after the last. Every
// part is counted as if it had a tile's rows, less one, more than it has. That gives it enough tiles, and at most one
// to spare, and the number of its first tile follows from its offset alone.
//
// Each offset is clamped between the two that the search has already found around it. All blocks meet an offset after
// the same two, so they agree on parts that hold each row exactly once, however wrong the offsets are.
template <bool kOwnsKeys>
FASTMC_DEVICE Tile find_tile(const Problem& problem, int head, int tile) {
  const int tile_rows = problem.tile_rows.value, last_part = problem.samples + 1;
  Range parts{0, last_part + 1}, queries{0, problem.queries}, keys{0, problem.keys};
  int first_tile = 0;
#pragma unroll 1
  while (parts.end - parts.begin > 1) {
    const int part = parts.begin + (parts.end - parts.begin) / 2;
    const int query = read_offset(problem.query_offsets, part - 1, queries);
    const int key = read_offset(problem.key_offsets, part - 1, keys);
    const int its_first = divide((kOwnsKeys ? key : query) + part * (tile_rows - 1), problem.tile_rows).quotient;
    if (its_first <= tile) {
      parts.begin = part, queries.begin = query, keys.begin = key, first_tile = its_first;
    } else {
      parts.end = part, queries.end = query, keys.end = key;
    }
  }
  const Range own = kOwnsKeys ? keys : queries;
  // Rows outside every sample, or beyond the longest that one may be, are padding.
  const bool is_sample = parts.begin != 0 && parts.begin != last_part;
  queries.end = min(queries.end, queries.begin + (is_sample ? problem.query_offsets.longest : 0));
  keys.end = min(keys.end, keys.begin + (is_sample ? problem.key_offsets.longest : 0));
  return {{0, head, own.begin + (tile - first_tile) * tile_rows}, own.end, queries, keys};
}

// Neighbouring blocks share a head, and so its streamed tiles in the L2 cache. Under a causal mask the last queries
// and the first keys have the most work, so they start first.
template <bool kOwnsKeys>
FASTMC_DEVICE Tile tile_of(const Problem& problem, int block) {
  const auto [matrix, turn] = divide(block, problem.row_tiles);
  const auto [batch, head] = divide(matrix, problem.grid_heads);
  const int tile = kOwnsKeys ? turn : problem.row_tiles.value - 1 - turn;
  if (problem.query_offsets.data) return find_tile<kOwnsKeys>(problem, head, tile);
  const int end = kOwnsKeys ? problem.keys : problem.queries;
  return {{batch, head, tile * problem.tile_rows.value}, end, {0, problem.queries}, {0, problem.keys}};
}

}  // namespace fastmc::gpu
