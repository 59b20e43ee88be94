// A warp's window on the [L,S] scores: masks, dropout, and tensors of that shape.
//
// The window's rows are the warp's own, and its columns are a step of the streamed sequence. A `Rows` type
// says which score that is: at(row, position) gives its coordinates.
#pragma once

#include "common/dropout.h"
#include "cuda/padding.cuh"

namespace fastmc::gpu {

struct Coordinates {
  int batch, head, query, key;
};

struct QueryRows {
  static constexpr bool kAreKeys = false;
  Place place;

  FASTMC_DEVICE Coordinates at(int row, int key) const { return {place.batch, place.head, place.first + row, key}; }
};

struct KeyRows {
  static constexpr bool kAreKeys = true;
  Place place;  // with the queries' head

  FASTMC_DEVICE Coordinates at(int row, int query) const { return {place.batch, place.head, query, place.first + row}; }
};

// Which rows a block owns. Neighbouring blocks share a head, and so its streamed tiles in the L2 cache.
// Under a causal mask the last queries and the first keys have the most work, so they start first.
template <class T, class Rows>
FASTMC_DEVICE Place place_of(unsigned block, unsigned tiles, unsigned heads) {
  const unsigned tile = block % tiles, matrix = block / tiles;
  return {int(matrix / heads), int(matrix % heads), int(Rows::kAreKeys ? tile : tiles - 1 - tile) * T::kRows};
}

// The warp copies its window of a [B,heads,L,S] tensor to `scratch`, with neighbouring lanes on
// neighbouring keys. Returns whether any entry differs from `filler`, which stands in beyond the edges.
template <class T, class Rows>
FASTMC_DEVICE bool read_window(typename T::WarpScratch& scratch, const Problem& problem, const Operand& tensor,
                               const Rows& rows, int first, float filler) {
  constexpr int kQueries = Rows::kAreKeys ? T::kWarpStep : T::kWarpRows;
  constexpr int kKeys = Rows::kAreKeys ? T::kWarpRows : T::kWarpStep;
  bool any = false;
  __syncwarp();
  gather<kQueries, kKeys, kWarpSize>(
      tensor, lane(), filler,
      [&](int query, int key) {
        const Coordinates at = Rows::kAreKeys ? rows.at(key, first + query) : rows.at(query, first + key);
        const bool inside = at.query < problem.queries && at.key < problem.keys;
        return inside ? offset_of(tensor, at.batch, at.head, at.query, at.key) : kNowhere;
      },
      [&](int query, int key, float value) {
        (Rows::kAreKeys ? scratch.at[key][query] : scratch.at[query][key]) = value;
        any |= value != filler;
      });
  __syncwarp();
  return __any_sync(kAllLanes, any);
}

// Writes a warp's rows of a [B,heads,L,S] tensor from left to right, with zeros for the skipped steps.
template <class T>
class WindowWriter {
 public:
  FASTMC_DEVICE WindowWriter(const Problem& problem, const Operand& tensor, QueryRows rows)
      : problem_(problem), tensor_(tensor), place_(rows.place) {}

  FASTMC_DEVICE void put(const typename T::Scores& window, int first, typename T::WarpScratch& scratch) {
    scratch.put(window);
    fill(min(first + T::kWarpStep, problem_.keys),
         [&](int row, int key) { return key < first ? 0.f : scratch.at[row][key - first]; });
  }

  FASTMC_DEVICE void finish() {
    fill(problem_.keys, [](int, int) { return 0.f; });
  }

 private:
  template <class Value>
  FASTMC_DEVICE void fill(int end, Value value) {
    const int rows = min(T::kWarpRows, problem_.queries - place_.first);
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      const int64_t start = offset_of(tensor_, place_.batch, place_.head, place_.first + row);
#pragma unroll 1
      for (int key = written_ + lane(); key < end; key += kWarpSize) write(tensor_, start + key, value(row, key));
    }
    written_ = end;
  }

  const Problem& problem_;
  const Operand& tensor_;
  Place place_;
  int written_ = 0;
};

// Computes a warp's scores, with -inf wherever any mask hides one.
template <class T, class Rows>
class Scorer {
 public:
  using Scores = typename T::Scores;

  FASTMC_DEVICE Scorer(const Problem& problem, const Sample& sample, const Rows& rows) : problem_(problem) {
    lowest_edge_ = kFar;
    highest_edge_ = 0;
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const Coordinates at = rows.at(Scores::row(i), 0);
      if constexpr (Rows::kAreKeys) {
        edge_[i] = sample.keys.keeps(at.key) ? sample.first_query(at.key) : kFar;
      } else {
        edge_[i] = sample.queries.keeps(at.query) ? max(at.query + sample.reach, 0) : 0;
      }
      lowest_edge_ = min(lowest_edge_, edge_[i]);
      highest_edge_ = max(highest_edge_, edge_[i]);
    }
    lowest_edge_ = across_lanes(lowest_edge_, Min());
    highest_edge_ = across_lanes(highest_edge_, Max());
  }

  // Adds to `scores`, which must be zeros. If the whole window is hidden, it multiplies nothing and
  // returns false.
  FASTMC_DEVICE bool compute(Scores& scores, const Rows& rows, const typename T::Row* own,
                             const typename T::Row* streamed, Step step, typename T::WarpScratch& scratch) const {
    const int end = step.first + T::kWarpStep;
    if (Rows::kAreKeys ? end <= lowest_edge_ : step.first >= highest_edge_) return false;
    const Operand& mask = problem_.attn_mask;
    if (mask.data && !read_window<T>(scratch, problem_, mask, rows, step.first, -INFINITY)) return false;

    T::Math::template dot_rows<T::kWidth>(scores, own, streamed);

    // Hidden scores are replaced rather than added to, which would keep a NaN.
    if (mask.data) {
      Scores::each([&](int i, int j) {
        const float bias = scratch.at[Scores::row(i)][Scores::column(j)];
        scores.at[i][j] = bias == -INFINITY ? bias : fmaf(scores.at[i][j], problem_.scale, bias);
      });
    } else if (problem_.scale_first) {
      Scores::each([&](int i, int j) { scores.at[i][j] = __fmul_rn(scores.at[i][j], problem_.scale); });
    }
    const bool within_edges = Rows::kAreKeys ? step.first >= highest_edge_ : end <= lowest_edge_;
    if (!within_edges || step.kept != low_bits(T::kWarpStep)) hide(scores, step);
    return true;
  }

 private:
  FASTMC_DEVICE void hide(Scores& scores, Step step) const {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const uint64_t before_edge = low_bits(edge_[i] - step.first);
      const uint64_t seen = (step.kept & (Rows::kAreKeys ? ~before_edge : before_edge)) >> Scores::first_column();
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) {
        if (!(seen >> Scores::column_offset(j) & 1)) scores.at[i][j] = -INFINITY;
      }
    }
  }

  const Problem& problem_;
  // The causal mask and the row's own padding, in one number: a query sees the keys before its edge, and a
  // key is seen by the queries from its edge on.
  int edge_[Scores::kRows];
  int lowest_edge_, highest_edge_;  // in the warp
};

FASTMC_DEVICE uint32_t dropout_key_of_query(const Problem& problem, Coordinates at) {
  return dropout_row_key(problem.seed, row_index(problem, at.batch, at.head, at.query));
}

FASTMC_DEVICE bool survives(const Problem& problem, uint32_t query_key, int key) {
  return dropout_bits(query_key, dropout_column_key(problem.seed, key)) >= problem.dropout_threshold;
}

// Clears the dropped weights of a window whose rows are queries. The gain is left to the caller.
template <class Scores, class Rows>
FASTMC_DEVICE void drop(Scores& weights, const Problem& problem, const Rows& rows, int first) {
  if (!problem.seed) return;
  uint32_t query_keys[Scores::kRows];
#pragma unroll
  for (int i = 0; i < Scores::kRows; ++i) query_keys[i] = dropout_key_of_query(problem, rows.at(Scores::row(i), 0));
  Scores::each([&](int i, int j) {
    weights.at[i][j] = survives(problem, query_keys[i], first + Scores::column(j)) ? weights.at[i][j] : 0.f;
  });
}

}  // namespace fastmc::gpu
