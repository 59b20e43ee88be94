// With P the softmax, W = dropout(P) the weights and O = W V:
//
//   dW = dO V^T + the weights' own gradient      mean_grad = rowsum(W * dW)
//   dS = P * (dropout(dW) - mean_grad)           which is also the gradient of attn_mask
//   dQ = scale * dS K      dK = scale * dS^T Q      dV = W^T dO
//
// Two kernels recompute P, one owning queries and the other keys. Every element of a gradient is then
// summed by one thread in a fixed order: there are no atomics, and the same call gives the same bits.
#pragma once

#include "cuda/scores.cuh"
#include "cuda/softmax.cuh"

namespace fastmc::gpu {

// Turns a window's `scores` into W and fills `grads` with dS. The two tiles hold dO and V, in the order of
// the window's rows and columns. terms(i, j) gives the RowTerms of an entry's query.
template <class T, class Rows, class Terms>
FASTMC_DEVICE void differentiate_window(typename T::Scores& scores, typename T::Scores& grads, const Problem& problem,
                                        const Rows& rows, int first, const typename T::Row* own,
                                        const typename T::Row* streamed, typename T::WarpScratch& scratch,
                                        Terms terms) {
  using Scores = typename T::Scores;
  if (problem.weights_grad.data) read_window<T>(scratch, problem, problem.weights_grad, rows, first, 0.f);
  T::Math::template dot_rows<T::kWidth>(grads, own, streamed);
  if (problem.weights_grad.data) {
    Scores::each([&](int i, int j) {
      const float own_grad = scratch.at[Scores::row(i)][Scores::column(j)];
      grads.at[i][j] += scores.at[i][j] == -INFINITY ? 0.f : own_grad;
    });
  }
  auto finish = [&](int i, int j, const RowTerms& row, float dropout_factor) {
    const float probability = weight_of(scores.at[i][j], row.statistics, problem.unit);
    grads.at[i][j] = probability * (grads.at[i][j] * dropout_factor - row.mean_grad);
    scores.at[i][j] = probability * dropout_factor;
  };
  if (problem.seed) {
    Scores::each([&](int i, int j) {
      const RowTerms row = terms(i, j);
      const int key = rows.at(Scores::row(i), first + Scores::column(j)).key;
      finish(i, j, row, survives(problem, row.dropout_key, key) ? problem.dropout_gain : 0.f);
    });
  } else {
    Scores::each([&](int i, int j) { finish(i, j, terms(i, j), 1.f); });
  }
}

// The first kernel. A block owns a tile of one head's queries: it works out their RowTerms, which the
// second kernel needs too, and then streams the keys and values for dQ and the mask's gradient.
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

  FASTMC_DEVICE QueryGrad(const Problem& problem, Shared& shared)
      : problem_(problem),
        shared_(shared),
        place_(place_of<T, QueryRows>(blockIdx.x, problem.row_tiles, problem.heads)),
        sample_(problem, place_.batch),
        rows_{{place_.batch, place_.head, place_.first + T::first_warp_row()}} {}

  FASTMC_DEVICE void run() {
    const bool any_query = load_own_rows<T>(shared_.query, problem_.query, sample_.queries, place_);
    load_own_rows<T>(shared_.output_grad, problem_.output_grad, sample_.queries, place_);
    load_own_rows<T>(shared_.output, problem_.output, sample_.queries, place_);
    RowTerms terms[Scores::kRows];
    find_terms(terms);
    if (!problem_.query_grad.data && !problem_.mask_grad.data) return;
    __syncthreads();  // the keys take the output's place

    typename T::Sums query_grad;
    accumulate(query_grad, terms, any_query ? sample_.key_end(place_.first + T::kRows) : 0);
    if (!problem_.query_grad.data) return;
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      query_grad.scale_or_clear(i, terms[i].statistics.inverse_sum == 0 ? 0.f : problem_.scale);
    }
    store_rows<T>(query_grad, shared_.query, problem_.query_grad, place_, problem_.queries);
  }

 private:
  using Scores = typename T::Scores;

  // Lane r finds the terms of the warp's row r, and hands them to the lanes that hold that row's scores.
  FASTMC_DEVICE void find_terms(RowTerms (&terms)[Scores::kRows]) {
    const Coordinates at = rows_.at(lane(), 0);
    const bool has_row = lane() < T::kWarpRows && at.query < problem_.queries;
    const int64_t index = row_index(problem_, at.batch, at.head, at.query);
    RowTerms mine{};
    if (has_row) mine.statistics = problem_.statistics[index];
    if (problem_.seed) mine.dropout_key = dropout_key_of_query(problem_, at);
    if (problem_.weights_grad.data) mine.mean_grad = mean_of_weights_grad();
    wait_for_tiles();
    if (has_row) mine.mean_grad += output_dot_grad(T::first_warp_row() + lane());
    if (has_row && problem_.terms) problem_.terms[index] = mine;
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      auto fetch = [&](auto value) { return __shfl_sync(kAllLanes, value, Scores::row(i)); };
      terms[i] = {{fetch(mine.statistics.row_max), fetch(mine.statistics.inverse_sum)},
                  fetch(mine.mean_grad),
                  fetch(mine.dropout_key)};
    }
  }

  // rowsum(W * dO V^T) is O . dO. Summed in the order of Fma::dot_rows, it cancels dW exactly in a row with
  // all its weight on one key.
  FASTMC_DEVICE float output_dot_grad(int row) {
    struct alignas(16) Vector {
      typename T::Element at[T::kVector];
    };
    float sum = 0;
#pragma unroll 2
    for (int column = 0; column < T::kWidth; column += T::kVector) {
      const Vector output = reinterpret_cast<const Vector&>(shared_.output[row][column]);
      const Vector grad = reinterpret_cast<const Vector&>(shared_.output_grad[row][column]);
#pragma unroll
      for (int k = 0; k < T::kVector; ++k) sum = fmaf(float(grad.at[k]), float(output.at[k]), sum);
    }
    return sum;
  }

  // The share of mean_grad that comes from the returned weights, for the warp's row `lane()`.
  FASTMC_DEVICE float mean_of_weights_grad() {
    const int rows = min(T::kWarpRows, sample_.queries.end() - rows_.place.first);
    float mine = 0;
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      float sum = 0;
#pragma unroll 1
      for (int key = lane(); key < sample_.keys.end(); key += kWarpSize) {
        auto entry = [&](const Operand& tensor) {
          return read(tensor, offset_of(tensor, place_.batch, place_.head, rows_.place.first + row, key));
        };
        const float weight = entry(problem_.weights), grad = entry(problem_.weights_grad);
        if (weight != 0) sum = fmaf(weight, grad, sum);
      }
      sum = across_lanes(sum, Sum());
      if (row == lane()) mine = sum;
    }
    return mine;
  }

  FASTMC_DEVICE void accumulate(typename T::Sums& query_grad, const RowTerms (&terms)[Scores::kRows], int key_end) {
    const Scorer<T, QueryRows> scorer(problem_, sample_, rows_);
    const int key_head = place_.head / problem_.group, own = T::first_warp_row();
    WindowWriter<T> mask_writer(problem_, problem_.mask_grad, rows_);
    auto& scratch = shared_.scratch[warp()];
    auto& streamed = shared_.streamed;
    stream<T>(
        sample_.keys, 0, key_end,
        [&](int stage, Step step) { streamed.load(problem_, place_.batch, key_head, stage, step); },
        [&](int stage, Step step) {
          Scores scores, grads;
          if (!scorer.compute(scores, rows_, shared_.query + own, streamed.key[stage], step, scratch)) return;
          differentiate_window<T>(scores, grads, problem_, rows_, step.first, shared_.output_grad + own,
                                  streamed.value[stage], scratch, [&](int i, int) { return terms[i]; });
          T::Math::add_weighted_rows(query_grad, grads, streamed.key[stage], 0, scratch);
          if (problem_.mask_grad.data) mask_writer.put(grads, step.first, scratch);
        });
    if (problem_.mask_grad.data) mask_writer.finish();
  }

  const Problem& problem_;
  Shared& shared_;
  const Place place_;
  const Sample sample_;
  const QueryRows rows_;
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

  FASTMC_DEVICE KeyGrad(const Problem& problem, Shared& shared)
      : problem_(problem),
        shared_(shared),
        place_(place_of<T, KeyRows>(blockIdx.x, problem.row_tiles, problem.key_heads)),
        sample_(problem, place_.batch) {}

  FASTMC_DEVICE void run() {
    const bool any_key = load_own_rows<T>(shared_.key, problem_.key, sample_.keys, place_);
    load_own_rows<T>(shared_.value, problem_.value, sample_.keys, place_);

    KeyRows rows{{place_.batch, place_.head * problem_.group, place_.first + T::first_warp_row()}};
    const Scorer<T, KeyRows> scorer(problem_, sample_, rows);
    const int query_end = any_key ? sample_.queries.end() : 0;
    typename T::Sums key_grad, value_grad;
#pragma unroll 1
    for (; rows.place.head < (place_.head + 1) * problem_.group; ++rows.place.head) {
      stream<T>(
          sample_.queries, sample_.first_query(place_.first), query_end,
          [&](int stage, Step step) { load_queries(rows.place.head, stage, step); },
          [&](int stage, Step step) { accumulate(key_grad, value_grad, scorer, rows, stage, step); });
    }
    if (problem_.group == 0) wait_for_tiles();  // no stream has done so

#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const bool kept = sample_.keys.keeps(rows.place.first + Scores::row(i));
      key_grad.scale_or_clear(i, kept ? problem_.scale : 0.f);
      value_grad.scale_or_clear(i, kept ? 1.f : 0.f);
    }
    if (problem_.key_grad.data) store_rows<T>(key_grad, shared_.key, problem_.key_grad, place_, problem_.keys);
    if (problem_.value_grad.data) store_rows<T>(value_grad, shared_.value, problem_.value_grad, place_, problem_.keys);
  }

 private:
  using Scores = typename T::Scores;

  FASTMC_DEVICE void load_queries(int head, int stage, Step step) {
    const Place queries{place_.batch, head, step.first};
    load_rows<T, T::kStep>(shared_.query[stage], problem_.query, step.kept, queries);
    load_rows<T, T::kStep>(shared_.output_grad[stage], problem_.output_grad, step.kept, queries);
    static_assert(T::kStep <= T::kThreads);
    if (const int row = int(threadIdx.x); row < T::kStep) {
      const RowTerms* from = problem_.terms + row_index(problem_, place_.batch, head, step.first + row);
      ptx::copy_async(&shared_.terms[stage][row], from, step.kept >> row & 1);
    }
  }

  FASTMC_DEVICE void accumulate(typename T::Sums& key_grad, typename T::Sums& value_grad,
                                const Scorer<T, KeyRows>& scorer, const KeyRows& rows, int stage, Step step) {
    const int own = T::first_warp_row(), first_column = T::share() * T::kWarpWidth;
    auto& scratch = shared_.scratch[warp()];
    Scores scores, grads;
    if (!scorer.compute(scores, rows, shared_.key + own, shared_.query[stage], step, scratch)) return;
    differentiate_window<T>(scores, grads, problem_, rows, step.first, shared_.value + own, shared_.output_grad[stage],
                            scratch, [&](int, int j) { return shared_.terms[stage][Scores::column(j)]; });
    T::Math::add_weighted_rows(value_grad, scores, shared_.output_grad[stage], first_column, scratch);
    T::Math::add_weighted_rows(key_grad, grads, shared_.query[stage], first_column, scratch);
  }

  const Problem& problem_;
  Shared& shared_;
  const Place place_;
  const Sample sample_;
};

}  // namespace fastmc::gpu
