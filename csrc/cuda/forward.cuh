// output = dropout(softmax(mask(scale * Q K^T))) V
//
// A block owns a tile of one head's queries, and each warp some of its rows. Keys and values stream past,
// and the scores never leave the registers. If the weights are wanted, a second pass over the keys
// recomputes them, now that each row's maximum and sum are known.
#pragma once

#include "cuda/dropout.cuh"
#include "cuda/scores.cuh"
#include "cuda/softmax.cuh"

namespace fastmc::gpu {

template <class T>
class Forward {
 public:
  struct Shared {
    typename T::Row query[T::kRows];
    KeyValueTiles<T> streamed;
    typename T::WarpScratch scratch[T::kWarps];
  };

  static FASTMC_DEVICE Tile tile(const Problem& problem) { return tile_of<false>(problem, int(blockIdx.x)); }

  FASTMC_DEVICE Forward(const Problem& problem, Shared& shared, const Tile& tile)
      : problem_(problem),
        shared_(shared),
        place_(tile.place),
        end_(tile.end),
        key_head_(divide(place_.head, problem.group).quotient),
        sample_(problem, tile),
        rows_{{place_.batch, place_.head, place_.first + T::first_warp_row()}},
        scorer_(problem, sample_, rows_),
        dropout_(problem, sample_, rows_) {}

  FASTMC_DEVICE void run() {
    const bool any_query = load_own_rows<T>(shared_.query, problem_.query, sample_.queries, place_);
    const Range keys = any_query ? sample_.keys_seen_by(place_.first, T::kRows) : Range{};

    OnlineSoftmax<T> softmax;
    attend(softmax, keys);
    RowStatistics statistics[Scores::kRows];
    normalise(softmax, statistics);
    if (given<T>(problem_.weights)) write_weights(statistics, keys);
    store_rows<T>(softmax.values, shared_.query, problem_.output, place_, end_);
  }

 private:
  using Scores = typename T::Scores;

  FASTMC_DEVICE auto& scratch() { return shared_.scratch[warp()]; }

  FASTMC_DEVICE VisibleKeys<T> visible_keys() const { return {problem_, sample_.keys, place_.batch, place_.head}; }

  FASTMC_DEVICE Scores score(int stage, Step step) {
    const auto* queries = shared_.query + T::first_warp_row();
    return scorer_.compute(rows_, queries, shared_.streamed.key[stage], step, scratch());
  }

  FASTMC_DEVICE void attend(OnlineSoftmax<T>& softmax, Range keys) {
    stream<T>(
        visible_keys(), keys,
        [&](int stage, Step step) { shared_.streamed.load(problem_, place_.batch, key_head_, stage, step); },
        [&](int stage, Step step) {
          if (!scorer_.sees_any(rows_, step, scratch())) return;
          Scores scores = score(stage, step);
          softmax.absorb(scores, problem_.unit);
          dropout_.drop(scores, step.first);
          T::Math::add_weighted_rows(softmax.values, scores, shared_.streamed.value[stage], 0, scratch());
        });
  }

  FASTMC_DEVICE void normalise(OnlineSoftmax<T>& softmax, RowStatistics (&statistics)[Scores::kRows]) {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      statistics[i] = statistics_of(softmax.row_max[i], softmax.row_sum(i));
      softmax.values.scale_or_clear(i, statistics[i].inverse_sum * problem_.dropout_gain);
      const int query = rows_.place.first + Scores::row(i);
      if (problem_.statistics && query < end_ && Scores::first_column() == 0) {
        problem_.statistics[row_index(problem_, place_.batch, place_.head, query)] = statistics[i];
      }
    }
  }

  FASTMC_DEVICE void write_weights(const RowStatistics (&statistics)[Scores::kRows], Range keys) {
    WindowWriter<T> writer(problem_, problem_.weights, rows_);
    stream<T>(
        visible_keys(), keys,
        [&](int stage, Step step) {
          const Place source{place_.batch, key_head_, step.first};
          load_rows<T, T::kStep>(shared_.streamed.key[stage], problem_.key, step.kept, source);
        },
        [&](int stage, Step step) {
          if (!scorer_.sees_any(rows_, step, scratch())) return;
          Scores scores = score(stage, step);
          Scores::each([&](int i, int j) {
            const float weight = weight_of(scores.at[i][j], statistics[i], problem_.unit) * problem_.dropout_gain;
            scores.at[i][j] = scores.at[i][j] == -INFINITY ? 0.f : weight;  // even in a row with a NaN
          });
          dropout_.drop(scores, step.first);
          writer.put(scores, step.first, scratch());
        });
    writer.finish();
  }

  const Problem& problem_;
  Shared& shared_;
  const Place place_;
  const int end_, key_head_;
  const Sample sample_;
  const QueryRows rows_;
  const Scorer<T, QueryRows> scorer_;
  const QueryDropout<T> dropout_;
};

}  // namespace fastmc::gpu
