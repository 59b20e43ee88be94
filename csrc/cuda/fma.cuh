// A warp's two matrix products in IEEE float32, by fused multiply-adds. tensor_cores.cuh has the same interface.
//
// The lanes form a 4x8 grid, and every read of shared memory is a float4 that one row or column of the grid shares.
// Each four neighbouring lanes form a 2x2 square of the grid, because a read in which lanes pair up like that takes two
// passes through the banks, while any other takes four.
#pragma once

#include "cuda/fragment.cuh"

namespace fastmc::gpu {

struct Fma {
  using Element = float;
  static constexpr bool kTensorCores = false;
  // Chunks have a single buffer, since float32 tiles are large and sm_75 has no asynchronous copy. Other blocks on the
  // multiprocessor hide the latency.
  static constexpr int kStages = 1;

  // With 16 bytes of padding, any eight consecutive rows start in different banks. A swizzle would add arithmetic to
  // the products' inner loops.
  static constexpr int kRowPadding = 4;

  template <class Row>
  static FASTMC_DEVICE auto& at(Row* tile, int row, int column) {
    return tile[row][column];
  }

  template <int kRows, int kColumns>
  using Scores = Fragment<kRows, kColumns, 8, 1, 2>;
  template <int kRows, int kColumns>
  using Accumulator = Fragment<kRows, kColumns, 8, 4, 2>;

  // scores [R,N] += left [R,kWidth] right [N,kWidth]^T
  template <int kWidth, class Scores, int kPitch>
  static FASTMC_DEVICE void gemm_nt(Scores& scores, const float (*left)[kPitch], const float (*right)[kPitch]) {
#pragma unroll 1
    for (int first = 0; first < kWidth; first += kTermsPerSum) {
      Scores part;
#pragma unroll
      for (int k = 0; k < kTermsPerSum; k += 4) add_four_terms(part, left, right, first + k);
      Scores::for_each([&](int i, int j) { scores.at[i][j] += part.at[i][j]; });
    }
  }

  // result [R,W] += weights [R,N] rows [N, first_column : first_column + W]
  template <class Accumulator, class Scores, int kPitch, class Scratch>
  static FASTMC_DEVICE void gemm_nn(Accumulator& result, const Scores& weights, const float (*rows)[kPitch],
                                    int first_column, Scratch& scratch) {
    scratch.store(weights);  // each lane needs whole rows of the weights
#pragma unroll 1
    for (int k = 0; k < Scores::kColumns * Scores::kLanes; k += 4) {
      Float4 a[Accumulator::kRows];
#pragma unroll
      for (int i = 0; i < Accumulator::kRows; ++i) a[i] = load_float4(scratch.at[Accumulator::row(i)][k]);
#pragma unroll
      for (int term = 0; term < 4; ++term) {
#pragma unroll
        for (int j = 0; j < Accumulator::kColumns; j += 4) {
          const Float4 b = load_float4(rows[k + term][first_column + Accumulator::column(j)]);
#pragma unroll
          for (int i = 0; i < Accumulator::kRows; ++i) {
#pragma unroll
            for (int n = 0; n < 4; ++n) result.at[i][j + n] = fmaf(a[i].at[term], b.at[n], result.at[i][j + n]);
          }
        }
      }
    }
  }

  // rows [R, first_column : first_column + W] = result [R,W]
  template <class Accumulator, int kPitch>
  static FASTMC_DEVICE void store(const Accumulator& result, float (*rows)[kPitch], int first_column) {
    Accumulator::for_each(
        [&](int i, int j) { rows[Accumulator::row(i)][first_column + Accumulator::column(j)] = result.at[i][j]; });
  }

 private:
  struct alignas(16) Float4 {
    float at[4];
  };

  static FASTMC_DEVICE Float4 load_float4(const float& first) { return reinterpret_cast<const Float4&>(first); }

  template <class Scores, int kPitch>
  static FASTMC_DEVICE void add_four_terms(Scores& scores, const float (*left)[kPitch], const float (*right)[kPitch],
                                           int k) {
    Float4 a[Scores::kRows];
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) a[i] = load_float4(left[Scores::row(i)][k]);
#pragma unroll
    for (int j = 0; j < Scores::kColumns; ++j) {
      const Float4 b = load_float4(right[Scores::column(j)][k]);
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) {
#pragma unroll
        for (int term = 0; term < 4; ++term) scores.at[i][j] = fmaf(a[i].at[term], b.at[term], scores.at[i][j]);
      }
    }
  }
};

}  // namespace fastmc::gpu
