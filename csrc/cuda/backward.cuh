// With P the softmax, W = dropout(P) the weights and O = W V:
//
//   dW = dO V^T + the weights' own gradient      mean_grad = rowsum(W * dW)
//   dS = P * (dropout(dW) - mean_grad)           which is also the gradient of attn_mask
//   dQ = scale * dS K      dK = scale * dS^T Q      dV = W^T dO
//
// Two kernels recompute P, one owning queries and the other keys. Every element of a gradient is then
// summed by one thread in a fixed order: there are no atomics, and the same call gives the same bits.
#pragma once

#include "cuda/dropout.cuh"
#include "cuda/mean_check.cuh"
#include "cuda/scores.cuh"
#include "cuda/softmax.cuh"

namespace fastmc::gpu {

// Fills `grads` with a window of dW. The two tiles hold dO and V, in the order of its rows and columns.
template <class T, class Rows>
FASTMC_DEVICE void find_weight_grads(typename T::Scores& grads, const typename T::Scores& scores,
                                     const Problem& problem, const Rows& rows, int first, const typename T::Row* own,
                                     const typename T::Row* streamed, typename T::WarpScratch& scratch) {
  using Scores = typename T::Scores;
  if (given<T>(problem.weights_grad)) read_window<T, false>(scratch, problem, rows, first);
  T::Math::template dot_rows<T::kWidth>(grads, own, streamed);
  if (given<T>(problem.weights_grad)) {
    Scores::each([&](int i, int j) {
      const float own_grad = scratch.at[Scores::row(i)][Scores::column(j)];
      grads.at[i][j] += scores.at[i][j] == -INFINITY ? 0.f : own_grad;
    });
  }
}

// What dropout makes of x. The product is never fused with a sum, so that both kernels round alike.
FASTMC_DEVICE float after_dropout(float x, bool kept, const Problem& problem) {
  return __fmul_rn(x, kept ? problem.dropout_gain : 0.f);
}

// The first kernel. A block owns a tile of one head's queries, and streams the keys and values for dQ and
// the mask's gradient. It leaves the queries' RowTerms for the second kernel.
//
// If one step holds all the keys, mean_grad is summed from the window. That reads less, and cancels dW
// exactly where one key has all the weight. Otherwise it is needed sooner, and comes from O . dO. Should
// MeanCheck find that too coarse, the block streams the keys again with the corrected means.
template <class T>
class QueryGrad {
 public:
  struct Shared {
    typename T::Row query[T::kRows], output_grad[T::kRows];
    union {
      typename T::Row output[T::kRows];
      KeyValueTiles<T> streamed;
    };
    typename T::WarpScratch scratch[T::kWarps];
  };

  static FASTMC_DEVICE Tile tile(const Problem& problem) { return tile_of<false>(problem, int(blockIdx.x)); }

  FASTMC_DEVICE QueryGrad(const Problem& problem, Shared& shared, const Tile& tile)
      : problem_(problem),
        shared_(shared),
        place_(tile.place),
        end_(tile.end),
        sample_(problem, tile),
        rows_{{place_.batch, place_.head, place_.first + T::first_warp_row()}},
        dropout_(problem, sample_, rows_) {}

  FASTMC_DEVICE void run() {
    const bool any_query = load_own_rows<T>(shared_.query, problem_.query, sample_.queries, place_);
    load_own_rows<T>(shared_.output_grad, problem_.output_grad, sample_.queries, place_);
    const Range keys = any_query ? sample_.keys_seen_by(place_.first, T::kRows) : Range{};
    const bool one_step = keys.end <= keys.begin + T::kStep;
    read_statistics();
    if (!one_step) find_means_from_output();

    typename T::Sums query_grad;
    if (problem_.query_grad.data || problem_.key_grad.data || given<T>(problem_.mask_grad)) {
#pragma unroll 1
      do {
        query_grad = {};
        accumulate(query_grad, keys, one_step);
      } while (!one_step && mean_check_.correct(mean_grad_));
    } else {
      wait_for_tiles();  // no stream has done so
    }
    if (problem_.terms) write_terms();
    if (!problem_.query_grad.data) return;
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      query_grad.scale_or_clear(i, statistics_[i].inverse_sum == 0 ? 0.f : problem_.scale);
    }
    store_rows<T>(query_grad, shared_.query, problem_.query_grad, place_, end_);
  }

 private:
  using Scores = typename T::Scores;

  FASTMC_DEVICE void read_statistics() {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const Coordinates at = rows_.at(Scores::row(i), 0);
      if (at.query < end_) {
        statistics_[i] = problem_.statistics[row_index(problem_, at.batch, at.head, at.query)];
      }
    }
  }

  FASTMC_DEVICE void write_terms() const {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const Coordinates at = rows_.at(Scores::row(i), 0);
      const RowTerms terms{statistics_[i], mean_grad_[i], problem_.seed ? dropout_.query_hash(i) : 0};
      if (at.query < end_ && Scores::first_column() == 0) {
        problem_.terms[row_index(problem_, at.batch, at.head, at.query)] = terms;
      }
    }
  }

  // Lane r finds the mean of the warp's row r, and hands it to the lanes that hold that row's scores.
  FASTMC_DEVICE void find_means_from_output() {
    load_own_rows<T>(shared_.output, problem_.output, sample_.queries, place_);
    float mean = given<T>(problem_.weights_grad) ? weights_dot_grad() : 0.f;
    wait_for_tiles();
    float term_size = 0;
    if (lane() < T::kWarpRows) mean += output_dot_grad(T::first_warp_row() + lane(), term_size);
    mean_check_.start(fmaxf(term_size, fabsf(mean)));
    __syncthreads();  // the keys take the output's place
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) mean_grad_[i] = __shfl_sync(kAllLanes, mean, Scores::row(i));
  }

  // In the order of Fma::dot_rows, so that it equals dW where the output is one of the values. `term_size`
  // gets the norm of the terms, as estimated from one in each vector.
  FASTMC_DEVICE float output_dot_grad(int row, float& term_size) const {
    struct alignas(16) Vector {
      typename T::Element at[T::kVector];
    };
    float sum = 0, squares = 0;
#pragma unroll 2
    for (int first = 0; first < T::kWidth; first += kTermsPerSum) {
      float part = 0;
#pragma unroll
      for (int column = first; column < first + kTermsPerSum; column += T::kVector) {
        const Vector output = reinterpret_cast<const Vector&>(T::Math::at(shared_.output, row, column));
        const Vector grad = reinterpret_cast<const Vector&>(T::Math::at(shared_.output_grad, row, column));
#pragma unroll
        for (int k = 0; k < T::kVector; ++k) part = fmaf(value_of(grad.at[k]), value_of(output.at[k]), part);
        const float term = value_of(grad.at[0]) * value_of(output.at[0]);
        squares = fmaf(term, term, squares);
      }
      sum += part;
    }
    term_size = ptx::square_root(squares * T::kVector);
    return sum;
  }

  // The returned weights times their own gradient, summed over the warp's row `lane()`.
  FASTMC_DEVICE float weights_dot_grad() const {
    const Operand &weights = problem_.weights, &grads = problem_.weights_grad;
    const int rows = min(T::kWarpRows, sample_.queries.end() - rows_.place.first);
    float mine = 0;
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      float sum = 0;
      with_data<T>(weights, [&](const auto* data) {
        const auto* weight_row = data + rows_.place.start(weights, row);
        const auto* grad_row = static_cast<decltype(data)>(grads.data) + rows_.place.start(grads, row);
#pragma unroll 1
        for (int key = lane(); key < sample_.keys.end(); key += kWarpSize) {
          const float weight = value_of(weight_row[key * weights.stride[3]]);
          const float grad = value_of(grad_row[key * grads.stride[3]]);
          sum += weight == 0 ? 0.f : weight * grad;
        }
      });
      sum = across_lanes(sum, Sum());
      if (row == lane()) mine = sum;
    }
    return mine;
  }

  FASTMC_DEVICE void find_means_from_window(const Scores& probabilities, const Scores& grads) {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) sum = fmaf(probabilities.at[i][j], grads.at[i][j], sum);
      mean_grad_[i] = Scores::across_row(sum, Sum());
    }
  }

  // Turns a window of dW into dS.
  FASTMC_DEVICE void through_softmax(Scores& grads, Scores& scores, int first, bool one_step) {
    if (problem_.seed) {
      dropout_.each(first,
                    [&](int i, int j, bool kept) { grads.at[i][j] = after_dropout(grads.at[i][j], kept, problem_); });
    }
    mean_check_.inspect(scores, grads, mean_grad_, statistics_, problem_.unit);
    Scores::each([&](int i, int j) { scores.at[i][j] = weight_of(scores.at[i][j], statistics_[i], problem_.unit); });
    if (one_step) find_means_from_window(scores, grads);
    Scores::each([&](int i, int j) { grads.at[i][j] = scores.at[i][j] * (grads.at[i][j] - mean_grad_[i]); });
  }

  FASTMC_DEVICE void accumulate(typename T::Sums& query_grad, Range keys, bool one_step) {
    const Scorer<T, QueryRows> scorer(problem_, sample_, rows_);
    const int key_head = divide(place_.head, problem_.group).quotient, own = T::first_warp_row();
    WindowWriter<T> mask_writer(problem_, problem_.mask_grad, rows_);
    auto& scratch = shared_.scratch[warp()];
    auto& streamed = shared_.streamed;
    stream<T>(
        VisibleKeys<T>{problem_, sample_.keys, place_.batch, place_.head}, keys,
        [&](int stage, Step step) { streamed.load(problem_, place_.batch, key_head, stage, step); },
        [&](int stage, Step step) {
          if (!scorer.sees_any(rows_, step, scratch)) return;
          Scores scores = scorer.compute(rows_, shared_.query + own, streamed.key[stage], step, scratch), grads;
          find_weight_grads<T>(grads, scores, problem_, rows_, step.first, shared_.output_grad + own,
                               streamed.value[stage], scratch);
          through_softmax(grads, scores, step.first, one_step);
          T::Math::add_weighted_rows(query_grad, grads, streamed.key[stage], 0, scratch);
          if (given<T>(problem_.mask_grad)) mask_writer.put(grads, step.first, scratch);
        });
    if (given<T>(problem_.mask_grad)) mask_writer.finish();
  }

  const Problem& problem_;
  Shared& shared_;
  const Place place_;
  const int end_;
  const Sample sample_;
  const QueryRows rows_;
  const QueryDropout<T> dropout_;
  RowStatistics statistics_[Scores::kRows] = {};
  float mean_grad_[Scores::kRows] = {};
  MeanCheck<T> mean_check_;
};

// The second kernel. A block owns a tile of one head's keys and values, and streams the queries of every
// head in its group. Its windows are transposed, so that W^T and dS^T are left operands as they stand.
template <class T>
class KeyGrad {
 public:
  struct Shared {
    typename T::Row key[T::kRows], value[T::kRows];
    typename T::Row query[T::kStages][T::kStep], output_grad[T::kStages][T::kStep];
    RowTerms terms[T::kStages][T::kStep];
    typename T::WarpScratch scratch[T::kWarps];
  };

  static FASTMC_DEVICE Tile tile(const Problem& problem) { return tile_of<true>(problem, int(blockIdx.x)); }

  FASTMC_DEVICE KeyGrad(const Problem& problem, Shared& shared, const Tile& tile)
      : problem_(problem), shared_(shared), place_(tile.place), end_(tile.end), sample_(problem, tile) {}

  FASTMC_DEVICE void run() {
    const bool any_key = load_own_rows<T>(shared_.key, problem_.key, sample_.keys, place_);
    load_own_rows<T>(shared_.value, problem_.value, sample_.keys, place_);

    const int group = problem_.group.value, first_key = place_.first + T::first_warp_row();
    const Range queries = any_key ? sample_.queries_seeing(place_.first, T::kRows) : Range{};
    const int first_column = first_key - sample_.keys.begin();
    if (problem_.seed) key_hashes_.fill([&](int row) { return dropout_column_key(problem_.seed, first_column + row); });
    Scorer<T, KeyRows> scorer(problem_, sample_, KeyRows{{place_.batch, place_.head * group, first_key}});
    typename T::Sums key_grad, value_grad;
#pragma unroll 1
    for (int head = place_.head * group; head < (place_.head + 1) * group; ++head) {
      const KeyRows rows{{place_.batch, head, first_key}};
      scorer.start_head(rows);
      stream<T>(
          sample_.queries, queries, [&](int stage, Step step) { load_queries(head, stage, step); },
          [&](int stage, Step step) { accumulate(key_grad, value_grad, scorer, rows, stage, step); });
    }
    if (group == 0) wait_for_tiles();  // no stream has done so

#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const bool kept = scorer.keeps_key(i);
      key_grad.scale_or_clear(i, kept ? problem_.scale : 0.f);
      value_grad.scale_or_clear(i, kept ? 1.f : 0.f);
    }
    if (problem_.key_grad.data) store_rows<T>(key_grad, shared_.key, problem_.key_grad, place_, end_);
    if (problem_.value_grad.data) store_rows<T>(value_grad, shared_.value, problem_.value_grad, place_, end_);
  }

 private:
  using Scores = typename T::Scores;

  FASTMC_DEVICE void load_queries(int head, int stage, Step step) {
    const Place queries{place_.batch, head, step.first};
    load_rows<T, T::kStep>(shared_.query[stage], problem_.query, step.kept, queries);
    load_rows<T, T::kStep>(shared_.output_grad[stage], problem_.output_grad, step.kept, queries);
    static_assert(T::kStep <= T::kThreads);
    if (const int row = int(ptx::thread_index()); row < T::kStep) {
      const RowTerms* from = problem_.terms + row_index(problem_, place_.batch, head, step.first + row);
      ptx::copy_async(&shared_.terms[stage][row], from, step.kept >> row & 1);
    }
  }

  FASTMC_DEVICE void accumulate(typename T::Sums& key_grad, typename T::Sums& value_grad,
                                const Scorer<T, KeyRows>& scorer, const KeyRows& rows, int stage, Step step) {
    const int own = T::first_warp_row(), first_column = T::share() * T::kWarpWidth;
    auto& scratch = shared_.scratch[warp()];
    if (!scorer.sees_any(rows, step, scratch)) return;
    Scores scores = scorer.compute(rows, shared_.key + own, shared_.query[stage], step, scratch), grads;
    find_weight_grads<T>(grads, scores, problem_, rows, step.first, shared_.value + own, shared_.output_grad[stage],
                         scratch);
    const RowTerms* terms = shared_.terms[stage];
    // Turns a score into its weight and dW into dS. dropout(x) is what this entry's dropout makes of x.
    auto through_softmax = [&](int i, int j, auto dropout) {
      const RowTerms query = terms[Scores::column(j)];
      const float probability = weight_of(scores.at[i][j], query.statistics, problem_.unit);
      grads.at[i][j] = probability * (dropout(grads.at[i][j]) - query.mean_grad);
      scores.at[i][j] = dropout(probability);
    };
    if (problem_.seed) {
      uint32_t key_hashes[Scores::kRows];
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) key_hashes[i] = key_hashes_.template at_row<Scores>(i);
      Scores::each([&](int i, int j) {
        const bool kept = survives(problem_, terms[Scores::column(j)].dropout_hash, key_hashes[i]);
        through_softmax(i, j, [&](float x) { return after_dropout(x, kept, problem_); });
      });
    } else {
      Scores::each([&](int i, int j) { through_softmax(i, j, [](float x) { return x; }); });
    }
    T::Math::add_weighted_rows(value_grad, scores, shared_.output_grad[stage], first_column, scratch);
    T::Math::add_weighted_rows(key_grad, grads, shared_.query[stage], first_column, scratch);
  }

  const Problem& problem_;
  Shared& shared_;
  const Place place_;
  const int end_;
  const Sample sample_;
  LaneVector<uint32_t, T::kWarpRows> key_hashes_;  // for dropout
};

}  // namespace fastmc::gpu
