// A warp's window on the [L,S] scores: masks, and tensors of that shape.
//
// The window's rows are the warp's own, and its columns are a step of the streamed sequence. A `Rows` type
// says which score that is: at(row, position) gives its coordinates.
#pragma once

#include "cuda/key_bias.cuh"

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

// The warp copies its window of attn_mask, or of the weights' gradient, to `scratch`. Returns whether any
// entry differs from the neutral one that stands in beyond the edges.
template <class T, bool kIsMask, class Rows>
FASTMC_DEVICE bool read_window(typename T::WarpScratch& scratch, const Problem& problem, const Rows& rows, int first) {
  const Operand& tensor = kIsMask ? problem.attn_mask : problem.weights_grad;
  const float filler = kIsMask ? -INFINITY : 0.f;
  constexpr int kQueries = Rows::kAreKeys ? T::kWarpStep : T::kWarpRows;
  constexpr int kKeys = Rows::kAreKeys ? T::kWarpRows : T::kWarpStep;
  const int first_key = rows.at(0, first).key;
  const Extent extent{low_bits<kQueries>(rows.query_count(problem, first)), problem.keys - first_key, filler};
  bool any = false;
  auto copy = [&](const auto* data) {
    gather<kQueries, kKeys, kWarpSize>(data + first_key * tensor.stride[3], tensor, rows.queries(first), extent,
                                       [&](int query, int key, float value) {
                                         (Rows::kAreKeys ? scratch.at[key][query] : scratch.at[query][key]) = value;
                                         any |= value != filler;
                                       });
  };
  __syncwarp();
  if constexpr (kIsMask) {
    with_mask_data<T>(tensor, copy);
  } else {
    with_data<T>(tensor, copy);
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
    edges_.fill([&](int row) {
      const Coordinates at = rows.at(row, 0);
      if constexpr (Rows::kAreKeys) {
        return sample.keys.keeps(at.key) ? sample.first_query(at.key) : kFar;
      } else {
        return sample.queries.keeps(at.query) ? max(at.query + sample.reach, 0) : 0;
      }
    });
    if constexpr (!Rows::kAreKeys) classify_steps();
  }

  // If the rows are keys, this comes before each head's queries, as a key_bias may differ between the heads.
  FASTMC_DEVICE void start_head(const Rows& rows) {
    if (problem_.key_bias.data) row_bias_ = read_key_bias<T, T::kWarpRows>(problem_, rows.place);
    classify_steps();
  }

  // Whether this thread's row i is real, if the rows are keys. The whole warp must ask.
  FASTMC_DEVICE bool keeps_key(int i) const { return edges_.template at_row<Scores>(i) != kFar; }

  // Whether any score of the window is visible. If so, `compute` must come next, before `scratch` has another use.
  FASTMC_DEVICE bool sees_any(const Rows& rows, Step step, typename T::WarpScratch& scratch) const {
    if (!partly_seen_.holds(step.first)) return false;
    return !given<T>(problem_.attn_mask) || read_window<T, true>(scratch, problem_, rows, step.first);
  }

  FASTMC_DEVICE Scores compute(const Rows& rows, const typename T::Row* own, const typename T::Row* streamed, Step step,
                               const typename T::WarpScratch& scratch) const {
    // A bool mask for each key has done its work by now, through `step.kept` or the edges.
    const bool adds_key_bias = problem_.key_bias.data && problem_.key_bias.dtype != DType::kBool;
    LaneVector<float, T::kWarpStep> column_bias;
    if (!Rows::kAreKeys && adds_key_bias) {
      const Coordinates at = rows.at(0, step.first);
      column_bias = read_key_bias<T, T::kWarpStep>(problem_, {at.batch, at.head, at.key});
    }

    Scores scores;
    T::Math::template dot_rows<T::kWidth>(scores, own, streamed);

    if (problem_.scale_first) {
      Scores::each([&](int i, int j) { scores.at[i][j] = __fmul_rn(scores.at[i][j], problem_.scale); });
    }
    if (given<T>(problem_.attn_mask)) add_window(scores, scratch);
    if (adds_key_bias) add_key_bias(scores, column_bias);
    if (!wholly_seen_.holds(step.first) || step.kept != kAllBits<T::kWarpStep>) hide(scores, step);
    return scores;
  }

 private:
  // The streamed positions that go with a row's edge. Both limits stop short of where they could overflow.
  FASTMC_DEVICE int band_begin(int edge) const {
    return Rows::kAreKeys ? max(edge, 0) : max(edge - problem_.band_width, 0);
  }
  FASTMC_DEVICE int band_end(int edge) const {
    return Rows::kAreKeys ? min(edge, kFar - problem_.band_width) + problem_.band_width : edge;
  }

  // The edges, where no query sees a key that the key_bias hides.
  FASTMC_DEVICE LaneVector<int, T::kWarpRows> visible_edges() const {
    LaneVector<int, T::kWarpRows> edges;
    edges.fill([&](int) { return Rows::kAreKeys && row_bias_.own() == -INFINITY ? kFar : edges_.own(); });
    return edges;
  }

  FASTMC_DEVICE void classify_steps() {
    const int edge = visible_edges().own(), begin = band_begin(edge), end = band_end(edge);
    partly_seen_ = {warp_min(begin + 1 - T::kWarpStep), warp_max(end)};
    wholly_seen_ = {warp_max(begin), warp_min(end + 1 - T::kWarpStep)};
  }

  FASTMC_DEVICE void add_window(Scores& scores, const typename T::WarpScratch& window) const {
    Scores::each([&](int i, int j) {
      // Adding -inf to a NaN would not hide it.
      const float bias = window.at[Scores::row(i)][Scores::column(j)];
      scores.at[i][j] = (bias == -INFINITY ? 0.f : scores.at[i][j]) + bias;
    });
  }

  FASTMC_DEVICE void add_key_bias(Scores& scores, const LaneVector<float, T::kWarpStep>& column_bias) const {
    constexpr int kKeys = Rows::kAreKeys ? Scores::kRows : Scores::kColumns;
    float bias[kKeys];
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
      bias[k] = Rows::kAreKeys ? row_bias_.template at_row<Scores>(k) : column_bias.template at_column<Scores>(k);
    }
    Scores::each([&](int i, int j) { scores.at[i][j] += bias[Rows::kAreKeys ? i : j]; });
  }

  FASTMC_DEVICE void hide(Scores& scores, Step step) const {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const int edge = visible_edges().template at_row<Scores>(i);
      const uint64_t band =
          low_bits<T::kWarpStep>(band_end(edge) - step.first) & ~low_bits<T::kWarpStep>(band_begin(edge) - step.first);
      const uint64_t seen = (step.kept & band) >> Scores::first_column();
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) {
        if (!(seen >> Scores::column_offset(j) & 1)) scores.at[i][j] = -INFINITY;
      }
    }
  }

  const Problem& problem_;
  // The window, the causal mask and the row's own padding, in one number: a query sees a band of keys that ends at its
  // edge, and a key is seen by a band of queries that begins at its edge. A padded row's band misses the sequence.
  LaneVector<int, T::kWarpRows> edges_;
  // Where a step may start to overlap any of the warp's bands, and to lie within all of them.
  Range partly_seen_{}, wholly_seen_{};
  LaneVector<float, T::kWarpRows> row_bias_;  // if the rows are keys and there is a key_bias
};

}  // namespace fastmc::gpu
