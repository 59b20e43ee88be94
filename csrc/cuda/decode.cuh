// The forward pass for a few queries over many keys, which is bound by reading the cache.
//
// A block's rows are the queries of all the heads that share one key head, so a group reads its cache once.
// All warps have the same rows and each takes a part of every step. A long cache is also split between
// blocks, and merge.cu then joins their results.
#pragma once

#include "cuda/dropout.cuh"
#include "cuda/partials.cuh"
#include "cuda/scores.cuh"

namespace fastmc::gpu {

// Rows count through a tile's queries for a group's first head, then for its second, and so on.
struct GroupRows {
  static constexpr bool kAreKeys = false;
  const Problem& problem;
  Place place;    // with the key head
  int first_row;  // of those that this block takes

  // A row beyond the group gets a query beyond the last.
  FASTMC_DEVICE Coordinates at(int row, int key) const {
    const auto [member, query] = divide(first_row + row, problem.tile_rows);
    const int group = problem.group.value;
    return {place.batch, place.head * group + member, member < group ? place.first + query : problem.queries, key};
  }

  FASTMC_DEVICE const GroupRows& queries(int /* first_key */) const { return *this; }
  FASTMC_DEVICE int query_count(const Problem&, int /* first_key */) const {
    return problem.group.value * problem.tile_rows.value - first_row;
  }

  // As a source of rows, like Place.
  FASTMC_DEVICE int64_t start(const Operand& tensor, int row) const {
    const Coordinates query = at(row, 0);
    return offset_of(tensor, query.batch, query.head, query.query);
  }
  FASTMC_DEVICE int64_t distance(const Operand& tensor, int row, int count) const {
    return start(tensor, row + count) - start(tensor, row);
  }
};

template <class T>
class Decode {
 public:
  static constexpr int kPartialPitch = kPartialHeader + T::kWidth;

  struct Shared {
    typename T::Row query[T::kRows];
    union {
      KeyValueTiles<T> streamed;
      float partials[T::kRows][T::kWarps * kPartialPitch];
    };
    typename T::WarpScratch scratch[T::kWarps];
  };

  // A tile has all of a sample's queries. Its rows may take several blocks, and each of those several splits.
  static FASTMC_DEVICE Tile tile(const Problem& problem) {
    return tile_of<false>(problem, without_splits(problem).quotient);
  }

  FASTMC_DEVICE Decode(const Problem& problem, Shared& shared, const Tile& tile)
      : problem_(problem),
        shared_(shared),
        split_(divide(int(blockIdx.x), problem.splits).remainder),
        end_(tile.end),
        rows_{problem, tile.place, without_splits(problem).remainder * T::kRows},
        sample_(problem, tile) {}

  FASTMC_DEVICE void run() {
    const bool any_query = load_queries();
    const Range keys = any_query ? sample_.keys_seen_by(rows_.place.first, problem_.tile_rows.value) : Range{};
    // Splits divide the sample's own length, so a mostly empty cache still spreads over the blocks.
    const int steps = (max(keys.end - keys.begin, 0) + T::kStep - 1) / T::kStep;
    const int steps_per_split = divide(steps + problem_.splits.value - 1, problem_.splits).quotient;
    const int span = max(steps_per_split * T::kStep, kMinKeysPerSplit);

    OnlineSoftmax<T> softmax;
    const int begin = keys.begin + split_ * span;
    attend(softmax, {begin, min(begin + span, keys.end)});
    publish(softmax);
    __syncthreads();
    join_warps();
  }

 private:
  using Scores = typename T::Scores;
  using Sums = typename T::Sums;
  static_assert(kMinKeysPerSplit % T::kStep == 0, "a step must not reach into the next split");

  // The block's tile, and which of that tile's blocks it is.
  static FASTMC_DEVICE Division without_splits(const Problem& problem) {
    return divide(divide(int(blockIdx.x), problem.splits).quotient, problem.group_tiles);
  }

  FASTMC_DEVICE bool load_queries() {
    const uint64_t kept =
        __ballot_sync(kAllLanes, lane() < T::kRows && sample_.queries.keeps(rows_.at(lane(), 0).query));
    load_rows<T, T::kRows>(shared_.query, problem_.query, kept, rows_);
    return kept != 0;
  }

  FASTMC_DEVICE void attend(OnlineSoftmax<T>& softmax, Range range) {
    const Scorer<T, GroupRows> scorer(problem_, sample_, rows_);
    const QueryDropout<T> dropout(problem_, sample_, rows_);
    // A key_bias is the same for the whole group here, so its first head speaks for all.
    const VisibleKeys<T> keys{problem_, sample_.keys, rows_.place.batch, rows_.place.head * problem_.group.value};
    const int own = warp() * T::kWarpStep;
    auto& scratch = shared_.scratch[warp()];
    auto& streamed = shared_.streamed;
    stream<T>(
        keys, range,
        [&](int stage, Step step) { streamed.load(problem_, rows_.place.batch, rows_.place.head, stage, step); },
        [&](int stage, Step step) {
          const Step part{step.first + own, step.kept >> own & kAllBits<T::kWarpStep>};
          if (!part.kept || !scorer.sees_any(rows_, part, scratch)) return;
          Scores scores = scorer.compute(rows_, shared_.query, streamed.key[stage] + own, part, scratch);
          softmax.absorb(scores, problem_.unit);
          dropout.drop(scores, part.first);
          T::Math::add_weighted_rows(softmax.values, scores, streamed.value[stage] + own, 0, scratch);
        });
  }

  FASTMC_DEVICE void publish(const OnlineSoftmax<T>& softmax) {
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      float* part = shared_.partials[Sums::row(i)] + warp() * kPartialPitch;
      const float row_sum = softmax.row_sum(i);
      if (Sums::first_column() == 0) part[0] = softmax.row_max[i], part[1] = row_sum;
#pragma unroll
      for (int j = 0; j < Sums::kColumns; ++j) part[kPartialHeader + Sums::column(j)] = softmax.values.at[i][j];
    }
  }

  FASTMC_DEVICE void join_warps() {
    const int rows = min(T::kRows, rows_.query_count(problem_, 0));
    const int width = problem_.output.columns;
#pragma unroll 1
    for (int index = int(ptx::thread_index()); index < rows * T::kWidth; index += T::kThreads) {
      const int row = index / T::kWidth, column = index % T::kWidth;
      const Coordinates at = rows_.at(row, 0);
      if (column >= width || at.query >= end_) continue;
      const Partial joined(shared_.partials[row], T::kWarps, kPartialPitch, column, problem_.unit);
      if (problem_.splits.value == 1) {
        joined.finish(problem_, at.batch, at.head, at.query, column);
      } else {
        const int64_t part = row_index(problem_, at.batch, at.head, at.query) * problem_.splits.value + split_;
        joined.save(problem_.partials + part * (kPartialHeader + width), column);
      }
    }
  }

  const Problem& problem_;
  Shared& shared_;
  const int split_, end_;
  const GroupRows rows_;
  const Sample sample_;
};

}  // namespace fastmc::gpu
