// A warp's two matrix products in IEEE float32. tensor_cores.cuh has the same interface.
//
// The lanes form a 4x8 grid, and every read of shared memory is a float4 that a row or column of it shares. Each four
// neighbouring lanes are a 2x2 square of the grid: a read in which lanes pair up like that takes two passes through
// the banks, and any other takes four.
#pragma once

#include "cuda/fragment.cuh"

namespace fastmc::gpu {

struct Fma {
  using Element = float;
  static constexpr bool kTensorCores = false;
  // Tiles of float32 are large, and sm_75 has no asynchronous copy. Other blocks hide the wait.
  static constexpr int kStages = 1;

  // With 16 spare bytes, any eight rows in succession start in different banks. A swizzle would add arithmetic to
  // the products' inner loops.
  static constexpr int kRowPadding = 4;

  template <class Row>
  static FASTMC_DEVICE auto& at(Row* tile, int row, int column) {
    return tile[row][column];
  }

  template <int kRows, int kColumns>
  using Scores = Fragment<kRows, kColumns, 8, 1, 2>;
  template <int kRows, int kColumns>
  using Sums = Fragment<kRows, kColumns, 8, 4, 2>;

  // scores [R,N] += left [R,kWidth] right [N,kWidth]^T
  template <int kWidth, class Scores, int kPitch>
  static FASTMC_DEVICE void dot_rows(Scores& scores, const float (*left)[kPitch], const float (*right)[kPitch]) {
#pragma unroll 1
    for (int first = 0; first < kWidth; first += kTermsPerSum) {
      Scores part;
#pragma unroll
      for (int k = 0; k < kTermsPerSum; k += 4) add_four_terms(part, left, right, first + k);
      Scores::each([&](int i, int j) { scores.at[i][j] += part.at[i][j]; });
    }
  }

  // sums [R,W] += weights [R,N] rows [N, first_column : first_column + W]
  template <class Sums, class Scores, int kPitch, class Scratch>
  static FASTMC_DEVICE void add_weighted_rows(Sums& sums, const Scores& weights, const float (*rows)[kPitch],
                                              int first_column, Scratch& scratch) {
    scratch.put(weights);  // each lane needs whole rows of them
#pragma unroll 1
    for (int k = 0; k < Scores::kColumns * Scores::kLanes; k += 4) {
      Four a[Sums::kRows];
#pragma unroll
      for (int i = 0; i < Sums::kRows; ++i) a[i] = four(scratch.at[Sums::row(i)][k]);
#pragma unroll
      for (int term = 0; term < 4; ++term) {
#pragma unroll
        for (int j = 0; j < Sums::kColumns; j += 4) {
          const Four b = four(rows[k + term][first_column + Sums::column(j)]);
#pragma unroll
          for (int i = 0; i < Sums::kRows; ++i) {
#pragma unroll
            for (int n = 0; n < 4; ++n) sums.at[i][j + n] = fmaf(a[i].at[term], b.at[n], sums.at[i][j + n]);
          }
        }
      }
    }
  }

  // rows [R, first_column : first_column + W] = sums [R,W]
  template <class Sums, int kPitch>
  static FASTMC_DEVICE void put(const Sums& sums, float (*rows)[kPitch], int first_column) {
    Sums::each([&](int i, int j) { rows[Sums::row(i)][first_column + Sums::column(j)] = sums.at[i][j]; });
  }

 private:
  struct alignas(16) Four {
    float at[4];
  };

  static FASTMC_DEVICE Four four(const float& first) { return reinterpret_cast<const Four&>(first); }

  template <class Scores, int kPitch>
  static FASTMC_DEVICE void add_four_terms(Scores& scores, const float (*left)[kPitch], const float (*right)[kPitch],
                                           int k) {
    Four a[Scores::kRows];
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) a[i] = four(left[Scores::row(i)][k]);
#pragma unroll
    for (int j = 0; j < Scores::kColumns; ++j) {
      const Four b = four(right[Scores::column(j)][k]);
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) {
#pragma unroll
        for (int term = 0; term < 4; ++term) scores.at[i][j] = fmaf(a[i].at[term], b.at[term], scores.at[i][j]);
      }
    }
  }
};

}  // namespace fastmc::gpu
