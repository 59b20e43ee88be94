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

  // The source of the window's queries, and how many exist from there on.
  FASTMC_DEVICE Place queries(int /* first_key */) const { return place; }
  FASTMC_DEVICE int query_count(const Problem& problem, int /* first_key */) const {
    return problem.queries - place.first;
  }
};

struct KeyRows {
  static constexpr bool kAreKeys = true;
  Place place;  // with the queries' head

  FASTMC_DEVICE Coordinates at(int row, int query) const { return {place.batch, place.head, query, place.first + row}; }
  FASTMC_DEVICE Place queries(int first) const { return {place.batch, place.head, first}; }
  FASTMC_DEVICE int query_count(const Problem& problem, int first) const { return problem.queries - first; }
};

// Whether the call has this tensor of the scores' shape.
template <class T>
FASTMC_DEVICE bool given(const Operand& tensor) {
  return !T::kTall && tensor.data;
}

// Which rows a block owns. Neighbouring blocks share a head, and so its streamed tiles in the L2 cache.
// Under a causal mask the last queries and the first keys have the most work, so they start first.
template <class T, class Rows>
FASTMC_DEVICE Place place_of(unsigned block, unsigned tiles, unsigned heads) {
  const unsigned tile = block % tiles, matrix = block / tiles;
  return {int(matrix / heads), int(matrix % heads), int(Rows::kAreKeys ? tile : tiles - 1 - tile) * T::kRows};
}

// The warp copies its window of attn_mask, or of the weights' gradient, to `scratch`. Returns whether any
// entry differs from the neutral one that stands in beyond the edges.
template <class T, bool kIsMask, class Rows>
FASTMC_DEVICE bool read_window(typename T::WarpScratch& scratch, const Problem& problem, const Rows& rows, int first) {
  const Operand& tensor = kIsMask ? problem.attn_mask : problem.weights_grad;
  const float filler = kIsMask ? -INFINITY : 0.f;
  constexpr int kQueries = Rows::kAreKeys ? T::kWarpStep : T::kWarpRows;
  constexpr int kKeys = Rows::kAreKeys ? T::kWarpRows : T::kWarpStep;
  const int first_key = rows.at(0, first).key;
  const Extent extent{low_bits(rows.query_count(problem, first)), problem.keys - first_key, filler};
  bool any = false;
  auto copy = [&](const auto* data) {
    gather<kQueries, kKeys, kWarpSize>(data + first_key * tensor.stride[3], tensor, rows.queries(first), extent,
                                       [&](int query, int key, float value) {
                                         (Rows::kAreKeys ? scratch.at[key][query] : scratch.at[query][key]) = value;
                                         any |= value != filler;
                                       });
  };
  __syncwarp();
  if (kIsMask && tensor.dtype == DType::kBool) {
    copy(static_cast<const uint8_t*>(tensor.data));
  } else {
    with_data<T, kIsMask>(tensor, copy);
  }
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
    with_data<T, true>(tensor_, [&](auto* data) {
#pragma unroll 1
      for (int key = written_ + lane(); key < end; key += kWarpSize) {
        auto* to = data + place_.start(tensor_, 0) + key;
#pragma unroll 4
        for (int row = 0; row < rows; ++row, to += tensor_.stride[2]) round_into(*to, value(row, key));
      }
    });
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
    if (given<T>(problem_.attn_mask) && !read_window<T, true>(scratch, problem_, rows, step.first)) return false;

    T::Math::template dot_rows<T::kWidth>(scores, own, streamed);

    if (problem_.scale_first) {
      const float scale = problem_.scale;
      Scores::each([&](int i, int j) { scores.at[i][j] = __fmul_rn(scores.at[i][j], scale); });
    }
    if (given<T>(problem_.attn_mask)) {
      Scores::each([&](int i, int j) {
        // Adding -inf to a NaN would not hide it.
        const float bias = scratch.at[Scores::row(i)][Scores::column(j)];
        scores.at[i][j] = (bias == -INFINITY ? 0.f : scores.at[i][j]) + bias;
      });
    }
    const bool within_edges = Rows::kAreKeys ? step.first >= highest_edge_ : end <= lowest_edge_;
    if (!within_edges || step.kept != low_bits(T::kWarpStep)) hide(scores, step);
    return true;
  }

  // Whether this thread's row i is real, if the rows are keys.
  FASTMC_DEVICE bool keeps_key(int i) const { return edge_[i] != kFar; }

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
