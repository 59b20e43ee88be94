// The forward kernel, which follows FlashAttention-2:
//
//   S = scale * Q K^T + bias     with -inf wherever a mask hides a score
//   P = softmax(S)               over the keys; all zeros in a row with no visible key
//   W = dropout(P)               the weights, which a call may ask for
//   O = W V
//
// A block owns a tile of one head's queries, and each warp owns some of those rows, so warps never exchange results.
// The keys and values stream past in chunks. For each chunk, the online softmax updates every row's maximum m, sum l
// and unnormalised output:
//
//   m' = max(m, rowmax(S))       E = exp(S - m')
//   l' = l * exp(m - m') + rowsum(E)
//   O' = O * exp(m - m') + dropout(E) V
//
// At the end O is divided by l, and m and 1 / l are saved for backward. If the weights are wanted, a second pass over
// the keys recomputes them from the final m and l. No tensor of scores is stored otherwise.
#pragma once

#include "cuda/dropout.cuh"
#include "cuda/scores.cuh"
#include "cuda/softmax.cuh"

namespace fastmc::gpu {

template <class T>
class Forward {
 public:
  struct Shared {
    typename T::Row query[T::kBlockRows];
    KeyValueTiles<T> streamed;
    typename T::WarpScratch scratch[T::kWarps];
  };

  static FASTMC_DEVICE Tile tile(const Params& params) { return tile_of<false>(params, int(blockIdx.x)); }

  FASTMC_DEVICE Forward(const Params& params, Shared& shared, const Tile& tile)
      : params_(params),
        shared_(shared),
        origin_(tile.origin),
        end_(tile.end),
        key_head_(divide(origin_.head, params.group).quotient),
        sample_(params, tile),
        rows_{{origin_.batch, origin_.head, origin_.first + T::first_warp_row()}},
        scorer_(params, sample_, rows_),
        dropout_(params, sample_, rows_) {}

  FASTMC_DEVICE void run() {
    const bool any_query = load_own_rows<T>(shared_.query, params_.query, sample_.queries, origin_);
    const Range keys = any_query ? sample_.keys_seen_by(origin_.first, T::kBlockRows) : Range{};

    OnlineSoftmax<T> softmax;
    attend(softmax, keys);
    RowStatistics statistics[Scores::kRows];
    normalise(softmax, statistics);
    if (has_tensor<T>(params_.weights)) write_weights(statistics, keys);
    // The queries are no longer needed, so the output is staged in their tile.
    store_rows<T>(softmax.output, shared_.query, params_.output, origin_, end_);
  }

 private:
  using Scores = typename T::Scores;

  FASTMC_DEVICE auto& scratch() { return shared_.scratch[warp()]; }

  FASTMC_DEVICE VisibleKeys<T> visible_keys() const { return {params_, sample_.keys, origin_.batch, origin_.head}; }

  FASTMC_DEVICE Scores compute_scores(int stage, Chunk chunk) {
    const auto* queries = shared_.query + T::first_warp_row();
    return scorer_.compute(rows_, queries, shared_.streamed.key[stage], chunk, scratch());
  }

  FASTMC_DEVICE void attend(OnlineSoftmax<T>& softmax, Range keys) {
    for_each_chunk<T>(
        visible_keys(), keys,
        [&](int stage, Chunk chunk) { shared_.streamed.load(params_, origin_.batch, key_head_, stage, chunk); },
        [&](int stage, Chunk chunk) {
          if (!scorer_.any_visible(rows_, chunk, scratch())) return;
          Scores scores = compute_scores(stage, chunk);
          softmax.update(scores, params_.exp2_scale);
          dropout_.drop(scores, chunk.first);
          T::Math::gemm_nn(softmax.output, scores, shared_.streamed.value[stage], 0, scratch());
        });
  }

  // Divides the output by each row's sum, applies dropout's gain, and saves the row statistics.
  FASTMC_DEVICE void normalise(OnlineSoftmax<T>& softmax, RowStatistics (&statistics)[Scores::kRows]) {
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      statistics[i] = statistics_of(softmax.row_max[i], softmax.row_sum(i));
      softmax.output.scale_or_clear(i, statistics[i].inverse_sum * params_.dropout_gain);
      const int query = rows_.origin.first + Scores::row(i);
      if (params_.statistics && query < end_ && Scores::first_column() == 0) {
        params_.statistics[row_index(params_, origin_.batch, origin_.head, query)] = statistics[i];
      }
    }
  }

  FASTMC_DEVICE void write_weights(const RowStatistics (&statistics)[Scores::kRows], Range keys) {
    ScoreTileWriter<T> writer(params_, params_.weights, rows_);
    for_each_chunk<T>(
        visible_keys(), keys,
        [&](int stage, Chunk chunk) {
          const TileOrigin source{origin_.batch, key_head_, chunk.first};
          load_rows<T, T::kChunkSize>(shared_.streamed.key[stage], params_.key, chunk.kept, source);
        },
        [&](int stage, Chunk chunk) {
          if (!scorer_.any_visible(rows_, chunk, scratch())) return;
          Scores scores = compute_scores(stage, chunk);
          Scores::for_each([&](int i, int j) {
            const float weight =
                probability_of(scores.at[i][j], statistics[i], params_.exp2_scale) * params_.dropout_gain;
            scores.at[i][j] = scores.at[i][j] == -INFINITY ? 0.f : weight;  // a hidden weight is 0 even in a NaN row
          });
          dropout_.drop(scores, chunk.first);
          writer.write(scores, chunk.first, scratch());
        });
    writer.finish();
  }

  const Params& params_;
  Shared& shared_;
  const TileOrigin origin_;
  const int end_, key_head_;
  const Sample sample_;
  const QueryRows rows_;
  const Scorer<T, QueryRows> scorer_;
  const QueryDropout<T> dropout_;
};

}  // namespace fastmc::gpu
