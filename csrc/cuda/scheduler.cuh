// The tile scheduler: it maps a block's index to the rows that the block owns, and to the sample that they belong to.
//
// A variable-length call is treated as a batch of one, whose positions count through the rows of all the samples. Each
// sample starts a new tile, so nothing in one sample, not even a NaN, can reach another.
#pragma once

#include "cuda/memory.cuh"

namespace fastmc::gpu {

struct Range {
  int begin, end;

  FASTMC_DEVICE bool contains(int position) const { return begin <= position && position < end; }
};

struct Tile {
  TileOrigin origin;
  int end;              // one past the sample's last row, padding included; a tile that starts there or later is empty
  Range queries, keys;  // the sample's positions, before any padding mask is applied
};

// Returns offsets[index], clamped to the limits.
FASTMC_DEVICE int read_offset(const Offsets& offsets, int index, Range limits) {
  const int64_t at = multiply_64(index, offsets.stride);
  const int64_t offset =
      offsets.is_int64 ? static_cast<const int64_t*>(offsets.data)[at] : static_cast<const int32_t*>(offsets.data)[at];
  return offset < limits.begin ? limits.begin : offset < limits.end ? int(offset) : limits.end;
}

// Finds a tile of a variable-length call by a binary search of the offsets.
//
// The offsets cut the rows into parts: the rows before the first sample, each sample, and the rows after the last. Part
// p, which starts at row r, gets the tiles from (r + p * (tile_rows - 1)) / tile_rows on. That gives every part enough
// tiles and at most one to spare, and needs no prefix sum over the earlier parts.
//
// The offsets are not validated, so the search clamps each one between the two that it has already found around it.
// Every block reaches a given offset through the same two. All blocks therefore agree on the parts, and each row
// belongs to exactly one, however wrong the offsets are.
template <bool kOwnsKeys>
FASTMC_DEVICE Tile find_varlen_tile(const Params& params, int head, int tile) {
  const int tile_rows = params.tile_rows.value, last_part = params.samples + 1;
  Range parts{0, last_part + 1}, queries{0, params.queries}, keys{0, params.keys};
  int first_tile = 0;
#pragma unroll 1
  while (parts.end - parts.begin > 1) {
    const int part = parts.begin + (parts.end - parts.begin) / 2;
    const int query = read_offset(params.query_offsets, part - 1, queries);
    const int key = read_offset(params.key_offsets, part - 1, keys);
    const int part_first_tile = divide((kOwnsKeys ? key : query) + part * (tile_rows - 1), params.tile_rows).quotient;
    if (part_first_tile <= tile) {
      parts.begin = part, queries.begin = query, keys.begin = key, first_tile = part_first_tile;
    } else {
      parts.end = part, queries.end = query, keys.end = key;
    }
  }
  const Range own = kOwnsKeys ? keys : queries;
  // Rows outside every sample, or beyond a sample's maximum length, are padding.
  const bool is_sample = parts.begin != 0 && parts.begin != last_part;
  queries.end = min(queries.end, queries.begin + (is_sample ? params.query_offsets.max_length : 0));
  keys.end = min(keys.end, keys.begin + (is_sample ? params.key_offsets.max_length : 0));
  return {{0, head, own.begin + (tile - first_tile) * tile_rows}, own.end, queries, keys};
}

// Returns the tile of a block, which owns keys if kOwnsKeys and queries otherwise.
//
// Neighbouring blocks work on the same head, so they share its chunks in the L2 cache. Under a causal mask, the last
// queries and the first keys have the most work, so their tiles are scheduled first.
template <bool kOwnsKeys>
FASTMC_DEVICE Tile tile_of(const Params& params, int block) {
  const auto [batch_head, order] = divide(block, params.tiles_per_head);
  const auto [batch, head] = divide(batch_head, params.grid_heads);
  const int tile = kOwnsKeys ? order : params.tiles_per_head.value - 1 - order;
  if (params.query_offsets.data) return find_varlen_tile<kOwnsKeys>(params, head, tile);
  const int end = kOwnsKeys ? params.keys : params.queries;
  return {{batch, head, tile * params.tile_rows.value}, end, {0, params.queries}, {0, params.keys}};
}

}  // namespace fastmc::gpu
