// Computes and masks a warp's tile of the [L,S] scores, and reads and writes tiles of other tensors of that shape.
//
// A score tile's rows are the warp's own rows, and its columns are one chunk of the streamed sequence. A `Rows` type
// (QueryRows, KeyRows, or GroupRows in decode.cuh) maps the tile to the whole matrix: at(row, position) returns the
// coordinates of the score for one of the warp's rows and a position of the streamed sequence.
#pragma once

#include "cuda/key_bias.cuh"

namespace fastmc::gpu {

struct Coordinates {
  int batch, head, query, key;
};

// The warp's rows are consecutive queries of one head.
struct QueryRows {
  static constexpr bool kAreKeys = false;
  TileOrigin origin;

  FASTMC_DEVICE Coordinates at(int row, int key) const { return {origin.batch, origin.head, origin.first + row, key}; }

  // These return the row source of the tile's queries, and the number of queries that exist from its first one on.
  FASTMC_DEVICE TileOrigin queries(int /* first_key */) const { return origin; }
  FASTMC_DEVICE int query_count(const Params& params, int /* first_key */) const {
    return params.queries - origin.first;
  }
};

// The warp's rows are consecutive keys, so its score tiles are transposed.
struct KeyRows {
  static constexpr bool kAreKeys = true;
  TileOrigin origin;  // its head is the query head, not the key head

  FASTMC_DEVICE Coordinates at(int row, int query) const {
    return {origin.batch, origin.head, query, origin.first + row};
  }
  FASTMC_DEVICE TileOrigin queries(int first) const { return {origin.batch, origin.head, first}; }
  FASTMC_DEVICE int query_count(const Params& params, int first) const { return params.queries - first; }
};

// Returns whether the call has this tensor of the scores' shape. In a tall kernel, that is false at compile time.
template <class T>
FASTMC_DEVICE bool has_tensor(const Operand& tensor) {
  return !T::kTall && tensor.data;
}

// The warp copies its tile of attn_mask (if kIsMask) or of the weights' gradient to `scratch`. Entries beyond the
// tensor's edges are -inf for the mask and 0 for the gradient. Returns whether any entry has another value.
template <class T, bool kIsMask, class Rows>
FASTMC_DEVICE bool load_score_tile(typename T::WarpScratch& scratch, const Params& params, const Rows& rows,
                                   int first) {
  const Operand& tensor = kIsMask ? params.attn_mask : params.weights_grad;
  const float fill_value = kIsMask ? -INFINITY : 0.f;
  constexpr int kQueries = Rows::kAreKeys ? T::kWarpChunkSize : T::kWarpRows;
  constexpr int kKeys = Rows::kAreKeys ? T::kWarpRows : T::kWarpChunkSize;
  const int first_key = rows.at(0, first).key;
  const ReadBounds bounds{low_bits<kQueries>(rows.query_count(params, first)), params.keys - first_key, fill_value};
  bool any = false;
  auto copy = [&](const auto* data) {
    load_elements<kQueries, kKeys, kWarpSize>(
        data + first_key * tensor.stride[3], tensor, rows.queries(first), bounds, [&](int query, int key, float value) {
          (Rows::kAreKeys ? scratch.at[key][query] : scratch.at[query][key]) = value;
          any |= value != fill_value;
        });
  };
  __syncwarp();
  if constexpr (kIsMask) {
    dispatch_mask_dtype<T>(tensor, copy);
  } else {
    dispatch_dtype<T>(tensor, copy);
  }
  __syncwarp();
  return __any_sync(kAllLanes, any);
}

// Writes a warp's rows of a [B,heads,L,S] tensor from left to right, with zeros for the chunks that were skipped.
template <class T>
class ScoreTileWriter {
 public:
  FASTMC_DEVICE ScoreTileWriter(const Params& params, const Operand& tensor, QueryRows rows)
      : params_(params), tensor_(tensor), origin_(rows.origin) {}

  FASTMC_DEVICE void write(const typename T::Scores& tile, int first, typename T::WarpScratch& scratch) {
    scratch.store(tile);
    write_until(min(first + T::kWarpChunkSize, params_.keys),
                [&](int row, int key) { return key < first ? 0.f : scratch.at[row][key - first]; });
  }

  // Writes zeros from the last tile to the end of the rows.
  FASTMC_DEVICE void finish() {
    write_until(params_.keys, [](int, int) { return 0.f; });
  }

 private:
  // Writes value(row, key) for every key that is still unwritten and lies before `end`.
  template <class Value>
  FASTMC_DEVICE void write_until(int end, Value value) {
    const int rows = min(T::kWarpRows, params_.queries - origin_.first);
    dispatch_dtype<T, true>(tensor_, [&](auto* data) {
#pragma unroll 1
      for (int key = written_ + lane(); key < end; key += kWarpSize) {
        auto* to = data + origin_.row_offset(tensor_, 0) + key;
#pragma unroll 4
        for (int row = 0; row < rows; ++row, to += tensor_.stride[2]) store_rounded(*to, value(row, key));
      }
    });
    written_ = end;
  }

  const Params& params_;
  const Operand& tensor_;
  TileOrigin origin_;
  int written_ = 0;  // the number of keys written so far
};

// Computes a warp's score tiles, with -inf for every score that a mask hides.
template <class T, class Rows>
class Scorer {
 public:
  using Scores = typename T::Scores;

  FASTMC_DEVICE Scorer(const Params& params, const Sample& sample, const Rows& rows) : params_(params) {
    edges_.fill([&](int row) {
      const Coordinates at = rows.at(row, 0);
      if constexpr (Rows::kAreKeys) {
        return sample.keys.keeps(at.key) ? sample.first_query(at.key) : kPastEnd;
      } else {
        return sample.queries.keeps(at.query) ? max(at.query + sample.band_end_offset, 0) : 0;
      }
    });
    if constexpr (!Rows::kAreKeys) classify_chunks();
  }

  // If the rows are keys, this must be called before each query head, since a key_bias may differ between the heads.
  FASTMC_DEVICE void start_head(const Rows& rows) {
    if (params_.key_bias.data) row_bias_ = read_key_bias<T, T::kWarpRows>(params_, rows.origin);
    classify_chunks();
  }

  // Returns whether this thread's row i is a kept key, if the rows are keys. The whole warp must call this together.
  FASTMC_DEVICE bool keeps_key(int i) const { return edges_.template at_row<Scores>(i) != kPastEnd; }

  // Returns false if the whole score tile is hidden and can be skipped. It leaves the tile of attn_mask in `scratch`,
  // so `compute` must follow before `scratch` is used for anything else.
  FASTMC_DEVICE bool any_visible(const Rows& rows, Chunk chunk, typename T::WarpScratch& scratch) const {
    if (!partly_visible_.contains(chunk.first)) return false;
    return !has_tensor<T>(params_.attn_mask) || load_score_tile<T, true>(scratch, params_, rows, chunk.first);
  }

  FASTMC_DEVICE Scores compute(const Rows& rows, const typename T::Row* own_rows, const typename T::Row* streamed,
                               Chunk chunk, const typename T::WarpScratch& scratch) const {
    // A bool key_bias adds nothing here. It has already hidden its keys, through `chunk.kept` or the edges.
    const bool adds_key_bias = params_.key_bias.data && params_.key_bias.dtype != DType::kBool;
    LaneVector<float, T::kWarpChunkSize> column_bias;
    if (!Rows::kAreKeys && adds_key_bias) {
      const Coordinates at = rows.at(0, chunk.first);
      column_bias = read_key_bias<T, T::kWarpChunkSize>(params_, {at.batch, at.head, at.key});
    }

    Scores scores;
    T::Math::template gemm_nt<T::kWidth>(scores, own_rows, streamed);

    if (params_.scale_before_max) {
      Scores::for_each([&](int i, int j) { scores.at[i][j] = __fmul_rn(scores.at[i][j], params_.scale); });
    }
    if (has_tensor<T>(params_.attn_mask)) add_attn_mask(scores, scratch);
    if (adds_key_bias) add_key_bias(scores, column_bias);
    if (!fully_visible_.contains(chunk.first) || chunk.kept != kAllBits<T::kWarpChunkSize>) {
      mask_band_and_padding(scores, chunk);
    }
    return scores;
  }

 private:
  // These return the limits of the band of streamed positions that a row with this edge sees. They clamp so that
  // nothing overflows.
  FASTMC_DEVICE int band_begin(int edge) const {
    return Rows::kAreKeys ? max(edge, 0) : max(edge - params_.band_width, 0);
  }
  FASTMC_DEVICE int band_end(int edge) const {
    return Rows::kAreKeys ? min(edge, kPastEnd - params_.band_width) + params_.band_width : edge;
  }

  // Returns the edges, except that a key which the key_bias hides counts as padding.
  FASTMC_DEVICE LaneVector<int, T::kWarpRows> visible_edges() const {
    LaneVector<int, T::kWarpRows> edges;
    edges.fill([&](int) { return Rows::kAreKeys && row_bias_.own() == -INFINITY ? kPastEnd : edges_.own(); });
    return edges;
  }

  // Finds the chunks that can be skipped, and those that need no masking by the band.
  FASTMC_DEVICE void classify_chunks() {
    const int edge = visible_edges().own(), begin = band_begin(edge), end = band_end(edge);
    partly_visible_ = {warp_min(begin + 1 - T::kWarpChunkSize), warp_max(end)};
    fully_visible_ = {warp_max(begin), warp_min(end + 1 - T::kWarpChunkSize)};
  }

  FASTMC_DEVICE void add_attn_mask(Scores& scores, const typename T::WarpScratch& mask_tile) const {
    Scores::for_each([&](int i, int j) {
      // A hidden score is cleared first, because NaN + -inf would still be NaN.
      const float bias = mask_tile.at[Scores::row(i)][Scores::column(j)];
      scores.at[i][j] = (bias == -INFINITY ? 0.f : scores.at[i][j]) + bias;
    });
  }

  FASTMC_DEVICE void add_key_bias(Scores& scores, const LaneVector<float, T::kWarpChunkSize>& column_bias) const {
    constexpr int kKeys = Rows::kAreKeys ? Scores::kRows : Scores::kColumns;
    float bias[kKeys];
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
      bias[k] = Rows::kAreKeys ? row_bias_.template at_row<Scores>(k) : column_bias.template at_column<Scores>(k);
    }
    Scores::for_each([&](int i, int j) { scores.at[i][j] += bias[Rows::kAreKeys ? i : j]; });
  }

  // Sets a score to -inf if its position is padding or lies outside its row's band.
  FASTMC_DEVICE void mask_band_and_padding(Scores& scores, Chunk chunk) const {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const int edge = visible_edges().template at_row<Scores>(i);
      const uint64_t band = low_bits<T::kWarpChunkSize>(band_end(edge) - chunk.first) &
                            ~low_bits<T::kWarpChunkSize>(band_begin(edge) - chunk.first);
      const uint64_t visible = (chunk.kept & band) >> Scores::first_column();
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) {
        if (!(visible >> Scores::column_offset(j) & 1)) scores.at[i][j] = -INFINITY;
      }
    }
  }

  const Params& params_;
  // A row's "edge" sums up the sliding window, the causal mask and the row's own padding in one number. A query sees a
  // band of keys that ends at its edge, and a key is seen by a band of queries that begins at its edge. A padded row
  // gets an edge whose band misses the sequence: 0 for a query, and kPastEnd for a key.
  LaneVector<int, T::kWarpRows> edges_;
  // A chunk that starts outside the first range overlaps none of the warp's bands. One that starts inside the second
  // lies within all of them.
  Range partly_visible_{}, fully_visible_{};
  LaneVector<float, T::kWarpRows> row_bias_;  // if the rows are keys and there is a key_bias
};

}  // namespace fastmc::gpu
