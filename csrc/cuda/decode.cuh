// The forward pass for a few queries over many keys, as in Flash-Decoding. It computes the formula of forward.cuh, but
// divides the keys instead of the queries, because its time goes on reading the KV cache.
//
// A block's rows are the queries of all the heads that share one key head, so that the group reads its keys and values
// once. All warps have the same rows. Each takes a part of every chunk, and the block merges their partial results at
// the end. A long KV cache is also split between blocks, whose results merge.cu then merges.
#pragma once

#include "cuda/dropout.cuh"
#include "cuda/partials.cuh"
#include "cuda/scores.cuh"

namespace fastmc::gpu {

// The rows of a decoding block. They count through the queries of the group's first head, then through those of its
// second head, and so on.
struct GroupRows {
  static constexpr bool kAreKeys = false;
  const Params& params;
  TileOrigin origin;  // its head is the key head
  int first_row;      // the first of the group's rows that this block owns

  // A row beyond the group's last head maps to a query beyond the last, which counts as padding.
  FASTMC_DEVICE Coordinates at(int row, int key) const {
    const auto [head_in_group, query] = divide(first_row + row, params.tile_rows);
    const int group = params.group.value;
    return {origin.batch, origin.head * group + head_in_group,
            head_in_group < group ? origin.first + query : params.queries, key};
  }

  FASTMC_DEVICE const GroupRows& queries(int /* first_key */) const { return *this; }
  FASTMC_DEVICE int query_count(const Params&, int /* first_key */) const {
    return params.group.value * params.tile_rows.value - first_row;
  }

  // These two make it a row source, like TileOrigin.
  FASTMC_DEVICE int64_t row_offset(const Operand& tensor, int row) const {
    const Coordinates query = at(row, 0);
    return offset_of(tensor, query.batch, query.head, query.query);
  }
  FASTMC_DEVICE int64_t row_distance(const Operand& tensor, int row, int count) const {
    return row_offset(tensor, row + count) - row_offset(tensor, row);
  }
};

template <class T>
class Decode {
 public:
  static constexpr int kPartialPitch = kPartialHeader + T::kWidth;

  struct Shared {
    typename T::Row query[T::kBlockRows];
    union {
      KeyValueTiles<T> streamed;
      float partials[T::kBlockRows][T::kWarps * kPartialPitch];
    };
    typename T::WarpScratch scratch[T::kWarps];
  };

  // A tile holds all of a sample's queries. The group's rows may need several blocks, and each of those several splits:
  // blockIdx.x is (tile * group_tiles + group tile) * splits + split.
  static FASTMC_DEVICE Tile tile(const Params& params) {
    return tile_of<false>(params, tile_and_group_tile(params).quotient);
  }

  FASTMC_DEVICE Decode(const Params& params, Shared& shared, const Tile& tile)
      : params_(params),
        shared_(shared),
        split_(divide(int(blockIdx.x), params.splits).remainder),
        end_(tile.end),
        rows_{params, tile.origin, tile_and_group_tile(params).remainder * T::kBlockRows},
        sample_(params, tile) {}

  FASTMC_DEVICE void run() {
    const bool any_query = load_queries();
    const Range keys = any_query ? sample_.keys_seen_by(rows_.origin.first, params_.tile_rows.value) : Range{};
    // The splits divide the sample's own keys, so a mostly empty KV cache is still spread over the blocks.
    const int chunks = (max(keys.end - keys.begin, 0) + T::kChunkSize - 1) / T::kChunkSize;
    const int chunks_per_split = divide(chunks + params_.splits.value - 1, params_.splits).quotient;
    const int keys_per_split = max(chunks_per_split * T::kChunkSize, kMinKeysPerSplit);

    OnlineSoftmax<T> softmax;
    const int begin = keys.begin + split_ * keys_per_split;
    attend(softmax, {begin, min(begin + keys_per_split, keys.end)});
    store_warp_partials(softmax);
    __syncthreads();
    merge_warps();
  }

 private:
  using Scores = typename T::Scores;
  using Accumulator = typename T::Accumulator;
  static_assert(kMinKeysPerSplit % T::kChunkSize == 0, "a chunk must not reach into the next split");

  // Returns the block's tile as the quotient, and its group tile as the remainder.
  static FASTMC_DEVICE Division tile_and_group_tile(const Params& params) {
    return divide(divide(int(blockIdx.x), params.splits).quotient, params.group_tiles);
  }

  // Starts to load the block's queries, and returns whether any of them is kept.
  FASTMC_DEVICE bool load_queries() {
    const uint64_t kept =
        __ballot_sync(kAllLanes, lane() < T::kBlockRows && sample_.queries.keeps(rows_.at(lane(), 0).query));
    load_rows<T, T::kBlockRows>(shared_.query, params_.query, kept, rows_);
    return kept != 0;
  }

  FASTMC_DEVICE void attend(OnlineSoftmax<T>& softmax, Range range) {
    const Scorer<T, GroupRows> scorer(params_, sample_, rows_);
    const QueryDropout<T> dropout(params_, sample_, rows_);
    // The host passes a key_bias only if it is the same for the whole group, so reading the first head's is enough.
    const VisibleKeys<T> keys{params_, sample_.keys, rows_.origin.batch, rows_.origin.head * params_.group.value};
    const int warp_offset = warp() * T::kWarpChunkSize;
    auto& scratch = shared_.scratch[warp()];
    auto& streamed = shared_.streamed;
    for_each_chunk<T>(
        keys, range,
        [&](int stage, Chunk chunk) { streamed.load(params_, rows_.origin.batch, rows_.origin.head, stage, chunk); },
        [&](int stage, Chunk chunk) {
          const Chunk warp_chunk{chunk.first + warp_offset, chunk.kept >> warp_offset & kAllBits<T::kWarpChunkSize>};
          if (!warp_chunk.kept || !scorer.any_visible(rows_, warp_chunk, scratch)) return;
          Scores scores = scorer.compute(rows_, shared_.query, streamed.key[stage] + warp_offset, warp_chunk, scratch);
          softmax.update(scores, params_.exp2_scale);
          dropout.drop(scores, warp_chunk.first);
          T::Math::gemm_nn(softmax.output, scores, streamed.value[stage] + warp_offset, 0, scratch);
        });
  }

  // Each warp stores its partial results over the streamed chunks, which are no longer needed.
  FASTMC_DEVICE void store_warp_partials(const OnlineSoftmax<T>& softmax) {
#pragma unroll
    for (int i = 0; i < Accumulator::kRows; ++i) {
      float* part = shared_.partials[Accumulator::row(i)] + warp() * kPartialPitch;
      const float row_sum = softmax.row_sum(i);
      if (Accumulator::first_column() == 0) part[kPartialMax] = softmax.row_max[i], part[kPartialSum] = row_sum;
#pragma unroll
      for (int j = 0; j < Accumulator::kColumns; ++j) {
        part[kPartialHeader + Accumulator::column(j)] = softmax.output.at[i][j];
      }
    }
  }

  // Merges the warps' partial results into the output or, if the keys are split, into this split's partial result.
  FASTMC_DEVICE void merge_warps() {
    const int rows = min(T::kBlockRows, rows_.query_count(params_, 0));
    const int width = params_.output.columns;
#pragma unroll 1
    for (int index = int(ptx::thread_index()); index < rows * T::kWidth; index += T::kThreads) {
      const int row = index / T::kWidth, column = index % T::kWidth;
      const Coordinates at = rows_.at(row, 0);
      if (column >= width || at.query >= end_) continue;
      const Partial merged(shared_.partials[row], T::kWarps, kPartialPitch, column, params_.exp2_scale);
      if (params_.splits.value == 1) {
        merged.finish(params_, at.batch, at.head, at.query, column);
      } else {
        const int64_t part = row_index(params_, at.batch, at.head, at.query) * params_.splits.value + split_;
        merged.store(params_.partials + part * (kPartialHeader + width), column);
      }
    }
  }

  const Params& params_;
  Shared& shared_;
  const int split_, end_;
  const GroupRows rows_;
  const Sample sample_;
};

}  // namespace fastmc::gpu
