// The two backward kernels. With the scores S, P = softmax(S), W = dropout(P) and O = W V as in forward.cuh:
//
//   dW    = dO V^T + the gradient of the returned weights, if any
//   delta = rowsum(W * dW)              which is rowsum(O * dO) if the returned weights have no gradient
//   dS    = P * (dropout(dW) - delta)   which is also the gradient of attn_mask
//   dQ    = scale * dS K
//   dK    = scale * dS^T Q
//   dV    = W^T dO
//
// Both kernels recompute P from the saved row statistics. Blocks own queries in the first, and keys in the second.
// Every element of a gradient is therefore summed by one thread in a fixed order: there are no atomics, and the same
// call gives the same bits.
#pragma once

#include "cuda/delta_check.cuh"
#include "cuda/dropout.cuh"
#include "cuda/scores.cuh"
#include "cuda/softmax.cuh"

namespace fastmc::gpu {

// Computes a tile of dW in `grads`, which must start as zeros. If the warp's rows are queries, `own_rows` holds dO and
// `streamed` holds V. If they are keys, it is the other way round.
template <class T, class Rows>
FASTMC_DEVICE void compute_weight_grads(typename T::Scores& grads, const typename T::Scores& scores,
                                        const Params& params, const Rows& rows, int first,
                                        const typename T::Row* own_rows, const typename T::Row* streamed,
                                        typename T::WarpScratch& scratch) {
  using Scores = typename T::Scores;
  if (has_tensor<T>(params.weights_grad)) load_score_tile<T, false>(scratch, params, rows, first);
  T::Math::template gemm_nt<T::kWidth>(grads, own_rows, streamed);
  if (has_tensor<T>(params.weights_grad)) {
    Scores::for_each([&](int i, int j) {
      const float returned_grad = scratch.at[Scores::row(i)][Scores::column(j)];
      grads.at[i][j] += scores.at[i][j] == -INFINITY ? 0.f : returned_grad;
    });
  }
}

// Applies dropout to x. The product is never fused into an FMA, so that both kernels round alike.
FASTMC_DEVICE float apply_dropout(float x, bool survived, const Params& params) {
  return __fmul_rn(x, survived ? params.dropout_gain : 0.f);
}

// The first kernel computes dQ and the mask's gradient. A block owns a tile of one head's queries, and streams the keys
// and values. It also writes each query's BackwardStatistics for the second kernel.
//
// If one chunk holds all the keys, delta is summed directly from the score tile. That reads less memory, and cancels dW
// exactly where one key has all the weight. With several chunks, delta is needed before they have all been seen, so it
// comes from rowsum(O * dO). If DeltaCheck finds that too inaccurate, the block streams the keys again with the
// corrected delta.
template <class T>
class QueryGrad {
 public:
  struct Shared {
    typename T::Row query[T::kBlockRows], output_grad[T::kBlockRows];
    union {
      typename T::Row output[T::kBlockRows];  // needed only for delta, before the first chunk is loaded
      KeyValueTiles<T> streamed;
    };
    typename T::WarpScratch scratch[T::kWarps];
  };

  static FASTMC_DEVICE Tile tile(const Params& params) { return tile_of<false>(params, int(blockIdx.x)); }

  FASTMC_DEVICE QueryGrad(const Params& params, Shared& shared, const Tile& tile)
      : params_(params),
        shared_(shared),
        origin_(tile.origin),
        end_(tile.end),
        sample_(params, tile),
        rows_{{origin_.batch, origin_.head, origin_.first + T::first_warp_row()}},
        dropout_(params, sample_, rows_) {}

  FASTMC_DEVICE void run() {
    const bool any_query = load_own_rows<T>(shared_.query, params_.query, sample_.queries, origin_);
    load_own_rows<T>(shared_.output_grad, params_.output_grad, sample_.queries, origin_);
    const Range keys = any_query ? sample_.keys_seen_by(origin_.first, T::kBlockRows) : Range{};
    const bool one_chunk = keys.end <= keys.begin + T::kChunkSize;
    read_statistics();
    if (!one_chunk) delta_from_output();

    typename T::Accumulator query_grad;
    if (params_.query_grad.data || params_.key_grad.data || has_tensor<T>(params_.mask_grad)) {
#pragma unroll 1
      do {
        query_grad = {};
        accumulate(query_grad, keys, one_chunk);
      } while (!one_chunk && delta_check_.correct(delta_));
    } else {
      wait_for_tiles();  // no main loop has waited for the block's own rows
    }
    if (params_.backward_statistics) write_backward_statistics();
    if (!params_.query_grad.data) return;
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      query_grad.scale_or_clear(i, statistics_[i].inverse_sum == 0 ? 0.f : params_.scale);
    }
    store_rows<T>(query_grad, shared_.query, params_.query_grad, origin_, end_);
  }

 private:
  using Scores = typename T::Scores;

  FASTMC_DEVICE void read_statistics() {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const Coordinates at = rows_.at(Scores::row(i), 0);
      if (at.query < end_) {
        statistics_[i] = params_.statistics[row_index(params_, at.batch, at.head, at.query)];
      }
    }
  }

  FASTMC_DEVICE void write_backward_statistics() const {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const Coordinates at = rows_.at(Scores::row(i), 0);
      const BackwardStatistics statistics{statistics_[i], delta_[i], params_.seed ? dropout_.query_hash(i) : 0};
      if (at.query < end_ && Scores::first_column() == 0) {
        params_.backward_statistics[row_index(params_, at.batch, at.head, at.query)] = statistics;
      }
    }
  }

  // Lane r computes delta for the warp's row r, and shuffles it to the lanes that hold that row's scores.
  FASTMC_DEVICE void delta_from_output() {
    load_own_rows<T>(shared_.output, params_.output, sample_.queries, origin_);
    float delta = has_tensor<T>(params_.weights_grad) ? weights_dot_grad() : 0.f;
    wait_for_tiles();
    float term_norm = 0;
    if (lane() < T::kWarpRows) delta += output_dot_grad(T::first_warp_row() + lane(), term_norm);
    delta_check_.begin(fmaxf(term_norm, fabsf(delta)));
    __syncthreads();  // the first chunk will overwrite the output's tile
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) delta_[i] = __shfl_sync(kAllLanes, delta, Scores::row(i));
  }

  // Returns O . dO for one row. It sums in the same order as Fma::gemm_nt, so that the result equals dW exactly if the
  // output is one of the values. `term_norm` receives the Euclidean norm of the products, estimated from the first one
  // in each 16-byte vector.
  FASTMC_DEVICE float output_dot_grad(int row, float& term_norm) const {
    struct alignas(16) Vector {
      typename T::Element at[T::kVectorSize];
    };
    float sum = 0, squares = 0;
#pragma unroll 2
    for (int first = 0; first < T::kWidth; first += kTermsPerSum) {
      float part = 0;
#pragma unroll
      for (int column = first; column < first + kTermsPerSum; column += T::kVectorSize) {
        const Vector output = reinterpret_cast<const Vector&>(T::Math::at(shared_.output, row, column));
        const Vector grad = reinterpret_cast<const Vector&>(T::Math::at(shared_.output_grad, row, column));
#pragma unroll
        for (int k = 0; k < T::kVectorSize; ++k) part = fmaf(to_float(grad.at[k]), to_float(output.at[k]), part);
        const float term = to_float(grad.at[0]) * to_float(output.at[0]);
        squares = fmaf(term, term, squares);
      }
      sum += part;
    }
    term_norm = ptx::square_root(squares * T::kVectorSize);
    return sum;
  }

  // Returns, in lane r, the dot product of the returned weights and their gradient over the warp's row r.
  FASTMC_DEVICE float weights_dot_grad() const {
    const Operand &weights = params_.weights, &grads = params_.weights_grad;
    const int rows = min(T::kWarpRows, sample_.queries.end() - rows_.origin.first);
    float result = 0;
#pragma unroll 1
    for (int row = 0; row < rows; ++row) {
      float sum = 0;
      dispatch_dtype<T>(weights, [&](const auto* data) {
        const auto* weight_row = data + rows_.origin.row_offset(weights, row);
        const auto* grad_row = static_cast<decltype(data)>(grads.data) + rows_.origin.row_offset(grads, row);
#pragma unroll 1
        for (int key = lane(); key < sample_.keys.end(); key += kWarpSize) {
          const float weight = to_float(weight_row[key * weights.stride[3]]);
          const float grad = to_float(grad_row[key * grads.stride[3]]);
          sum += weight == 0 ? 0.f : weight * grad;
        }
      });
      sum = reduce_lanes(sum, Sum());
      if (row == lane()) result = sum;
    }
    return result;
  }

  FASTMC_DEVICE void delta_from_score_tile(const Scores& probabilities, const Scores& grads) {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < Scores::kColumns; ++j) sum = fmaf(probabilities.at[i][j], grads.at[i][j], sum);
      delta_[i] = Scores::reduce_row(sum, Sum());
    }
  }

  // Turns a tile of dW into dS, and the tile of scores into P.
  FASTMC_DEVICE void softmax_backward(Scores& grads, Scores& scores, int first, bool one_chunk) {
    if (params_.seed) {
      dropout_.for_each(first, [&](int i, int j, bool survived) {
        grads.at[i][j] = apply_dropout(grads.at[i][j], survived, params_);
      });
    }
    delta_check_.inspect(scores, grads, delta_);
    Scores::for_each(
        [&](int i, int j) { scores.at[i][j] = probability_of(scores.at[i][j], statistics_[i], params_.exp2_scale); });
    if (one_chunk) delta_from_score_tile(scores, grads);
    Scores::for_each([&](int i, int j) { grads.at[i][j] = scores.at[i][j] * (grads.at[i][j] - delta_[i]); });
    delta_check_.add(grads);
  }

  // Makes one pass over the keys, which adds dS K to `query_grad` and writes the mask's gradient.
  FASTMC_DEVICE void accumulate(typename T::Accumulator& query_grad, Range keys, bool one_chunk) {
    const Scorer<T, QueryRows> scorer(params_, sample_, rows_);
    const int key_head = divide(origin_.head, params_.group).quotient, warp_row = T::first_warp_row();
    ScoreTileWriter<T> mask_writer(params_, params_.mask_grad, rows_);
    auto& scratch = shared_.scratch[warp()];
    auto& streamed = shared_.streamed;
    for_each_chunk<T>(
        VisibleKeys<T>{params_, sample_.keys, origin_.batch, origin_.head}, keys,
        [&](int stage, Chunk chunk) { streamed.load(params_, origin_.batch, key_head, stage, chunk); },
        [&](int stage, Chunk chunk) {
          if (!scorer.any_visible(rows_, chunk, scratch)) return;
          Scores scores = scorer.compute(rows_, shared_.query + warp_row, streamed.key[stage], chunk, scratch), grads;
          compute_weight_grads<T>(grads, scores, params_, rows_, chunk.first, shared_.output_grad + warp_row,
                                  streamed.value[stage], scratch);
          softmax_backward(grads, scores, chunk.first, one_chunk);
          T::Math::gemm_nn(query_grad, grads, streamed.key[stage], 0, scratch);
          if (has_tensor<T>(params_.mask_grad)) mask_writer.write(grads, chunk.first, scratch);
        });
    if (has_tensor<T>(params_.mask_grad)) mask_writer.finish();
  }

  const Params& params_;
  Shared& shared_;
  const TileOrigin origin_;
  const int end_;
  const Sample sample_;
  const QueryRows rows_;
  const QueryDropout<T> dropout_;
  RowStatistics statistics_[Scores::kRows] = {};
  float delta_[Scores::kRows] = {};
  DeltaCheck<T> delta_check_;
};

// The second kernel computes dK and dV. A block owns a tile of one key head's keys and values, and streams the queries
// of every head in its group. Its score tiles are transposed, so W^T and dS^T are already laid out as left operands.
template <class T>
class KeyGrad {
 public:
  struct Shared {
    typename T::Row key[T::kBlockRows], value[T::kBlockRows];
    typename T::Row query[T::kStages][T::kChunkSize], output_grad[T::kStages][T::kChunkSize];
    BackwardStatistics backward_statistics[T::kStages][T::kChunkSize];
    typename T::WarpScratch scratch[T::kWarps];
  };

  static FASTMC_DEVICE Tile tile(const Params& params) { return tile_of<true>(params, int(blockIdx.x)); }

  FASTMC_DEVICE KeyGrad(const Params& params, Shared& shared, const Tile& tile)
      : params_(params), shared_(shared), origin_(tile.origin), end_(tile.end), sample_(params, tile) {}

  FASTMC_DEVICE void run() {
    const bool any_key = load_own_rows<T>(shared_.key, params_.key, sample_.keys, origin_);
    load_own_rows<T>(shared_.value, params_.value, sample_.keys, origin_);

    const int group = params_.group.value, first_key = origin_.first + T::first_warp_row();
    const Range queries = any_key ? sample_.queries_seeing(origin_.first, T::kBlockRows) : Range{};
    const int first_column = first_key - sample_.keys.begin();
    if (params_.seed) key_hashes_.fill([&](int row) { return dropout_column_key(params_.seed, first_column + row); });
    Scorer<T, KeyRows> scorer(params_, sample_, KeyRows{{origin_.batch, origin_.head * group, first_key}});
    typename T::Accumulator key_grad, value_grad;
#pragma unroll 1
    for (int head = origin_.head * group; head < (origin_.head + 1) * group; ++head) {
      const KeyRows rows{{origin_.batch, head, first_key}};
      scorer.start_head(rows);
      for_each_chunk<T>(
          sample_.queries, queries, [&](int stage, Chunk chunk) { load_queries(head, stage, chunk); },
          [&](int stage, Chunk chunk) { accumulate(key_grad, value_grad, scorer, rows, stage, chunk); });
    }
    if (group == 0) wait_for_tiles();  // with no query heads, no main loop has waited for the block's own rows

#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const bool kept = scorer.keeps_key(i);
      key_grad.scale_or_clear(i, kept ? params_.scale : 0.f);
      value_grad.scale_or_clear(i, kept ? 1.f : 0.f);
    }
    if (params_.key_grad.data) store_rows<T>(key_grad, shared_.key, params_.key_grad, origin_, end_);
    if (params_.value_grad.data) store_rows<T>(value_grad, shared_.value, params_.value_grad, origin_, end_);
  }

 private:
  using Scores = typename T::Scores;

  FASTMC_DEVICE void load_queries(int head, int stage, Chunk chunk) {
    const TileOrigin queries{origin_.batch, head, chunk.first};
    load_rows<T, T::kChunkSize>(shared_.query[stage], params_.query, chunk.kept, queries);
    load_rows<T, T::kChunkSize>(shared_.output_grad[stage], params_.output_grad, chunk.kept, queries);
    static_assert(T::kChunkSize <= T::kThreads);
    if (const int row = int(ptx::thread_index()); row < T::kChunkSize) {
      const BackwardStatistics* from =
          params_.backward_statistics + row_index(params_, origin_.batch, head, chunk.first + row);
      ptx::copy_async(&shared_.backward_statistics[stage][row], from, chunk.kept >> row & 1);
    }
  }

  // Adds one chunk's dS^T Q to `key_grad`, and its W^T dO to `value_grad`.
  FASTMC_DEVICE void accumulate(typename T::Accumulator& key_grad, typename T::Accumulator& value_grad,
                                const Scorer<T, KeyRows>& scorer, const KeyRows& rows, int stage, Chunk chunk) {
    const int warp_row = T::first_warp_row(), first_column = T::warp_in_row() * T::kWarpWidth;
    auto& scratch = shared_.scratch[warp()];
    if (!scorer.any_visible(rows, chunk, scratch)) return;
    Scores scores = scorer.compute(rows, shared_.key + warp_row, shared_.query[stage], chunk, scratch), grads;
    compute_weight_grads<T>(grads, scores, params_, rows, chunk.first, shared_.value + warp_row,
                            shared_.output_grad[stage], scratch);
    const BackwardStatistics* backward_statistics = shared_.backward_statistics[stage];
    // Turns one score into W, and its dW into dS. dropout(x) applies this entry's dropout to x.
    auto softmax_backward = [&](int i, int j, auto dropout) {
      const BackwardStatistics query = backward_statistics[Scores::column(j)];
      const float probability = probability_of(scores.at[i][j], query.statistics, params_.exp2_scale);
      grads.at[i][j] = probability * (dropout(grads.at[i][j]) - query.delta);
      scores.at[i][j] = dropout(probability);
    };
    if (params_.seed) {
      uint32_t key_hashes[Scores::kRows];
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) key_hashes[i] = key_hashes_.template at_row<Scores>(i);
      Scores::for_each([&](int i, int j) {
        const bool survived = survives(params_, backward_statistics[Scores::column(j)].dropout_hash, key_hashes[i]);
        softmax_backward(i, j, [&](float x) { return apply_dropout(x, survived, params_); });
      });
    } else {
      Scores::for_each([&](int i, int j) { softmax_backward(i, j, [](float x) { return x; }); });
    }
    T::Math::gemm_nn(value_grad, scores, shared_.output_grad[stage], first_column, scratch);
    T::Math::gemm_nn(key_grad, grads, shared_.query[stage], first_column, scratch);
  }

  const Params& params_;
  Shared& shared_;
  const TileOrigin origin_;
  const int end_;
  const Sample sample_;
  LaneVector<uint32_t, T::kWarpRows> key_hashes_;  // for dropout
};

}  // namespace fastmc::gpu
