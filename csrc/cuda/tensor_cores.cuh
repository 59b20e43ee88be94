// A warp's two matrix products in float16 or bfloat16, on tensor cores. fma.cuh has the same interface.
//
// `gemm_nt` multiplies two tiles in shared memory, as in Q K^T. `gemm_nn` multiplies a score tile in registers by a
// tile in shared memory, as in P V. Each ldmatrix fetches 16x16 elements, which feed two mma instructions for every 16
// rows that the warp owns.
#pragma once

#include "cuda/fragment.cuh"

namespace fastmc::gpu {

template <class Half>
struct TensorCores {
  using Element = Half;
  static constexpr bool kTensorCores = true;
  static constexpr int kStages = 2;  // chunks are double-buffered

  static constexpr int kRowPadding = 0;

  // Returns an element of a tile. Rows are swizzled: their 16-byte vectors are permuted so that one column of any eight
  // consecutive rows covers all the banks. The pattern repeats, so `tile` may point at any row that is a multiple of 8.
  template <class Row>
  static FASTMC_DEVICE auto& at(Row* tile, int row, int column) {
    constexpr int kRowsPerLine = sizeof(Row) < 128 ? 128 / sizeof(Row) : 1;  // the banks hold 128 bytes
    return tile[row][column ^ (row & 7) / kRowsPerLine * 8];
  }

  template <int kRows, int kColumns>
  using Scores = Fragment<kRows, kColumns, 4, 2>;
  template <int kRows, int kColumns>
  using Accumulator = Fragment<kRows, kColumns, 4, 2>;

  // scores [R,N] += left [R,kWidth] right [N,kWidth]^T
  template <int kWidth, class Scores, int kPitch>
  static FASTMC_DEVICE void gemm_nt(Scores& scores, const Element (*left)[kPitch], const Element (*right)[kPitch]) {
    constexpr int kRowTiles = Scores::kRows / 2;
    const LaneAddress<kPitch> left_lane(left, lane() % 16, lane() / 16 * 8);
    const LaneAddress<kPitch> right_lane(right, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 8);
#pragma unroll
    for (int k = 0; k < kWidth; k += 16) {
      uint32_t a[kRowTiles][4], b[4];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) ptx::load_matrices<false>(a[m], left_lane.advanced(16 * m, k));
#pragma unroll
      for (int n = 0; n < Scores::kColumns / 4; ++n) {
        ptx::load_matrices<false>(b, right_lane.advanced(16 * n, k));
        mma_16_columns(scores, n, a, b);
      }
    }
  }

  // result [R,W] += weights [R,N] rows [N, first_column : first_column + W], with first_column a multiple of 64
  template <class Accumulator, class Scores, int kPitch, class Unused>
  static FASTMC_DEVICE void gemm_nn(Accumulator& result, const Scores& weights, const Element (*rows)[kPitch],
                                    int first_column, Unused&) {
    constexpr int kRowTiles = Scores::kRows / 2;
    const LaneAddress<kPitch> rows_lane(rows, lane() % 16, first_column + lane() / 16 * 8);
#pragma unroll
    for (int k = 0; k < Scores::kColumns / 4; ++k) {
      // Two accumulator tiles side by side have the layout of one left operand, so nothing moves between lanes.
      uint32_t a[kRowTiles][4], b[4];
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
#pragma unroll
        for (int part = 0; part < 4; ++part) {
          const int i = 2 * m + part % 2, j = 4 * k + part / 2 * 2;
          a[m][part] = pack(weights.at[i][j], weights.at[i][j + 1]);
        }
      }
#pragma unroll
      for (int n = 0; n < Accumulator::kColumns / 4; ++n) {
        ptx::load_matrices<true>(b, rows_lane.advanced(16 * k, 16 * n));
        mma_16_columns(result, n, a, b);
      }
    }
  }

  // rows [R, first_column : first_column + W] = result [R,W]
  template <class Accumulator, int kPitch>
  static FASTMC_DEVICE void store(const Accumulator& result, Element (*rows)[kPitch], int first_column) {
    const LaneAddress<kPitch> first(rows, Accumulator::row(0), first_column + Accumulator::first_column());
    Accumulator::for_each([&](int i, int j) {
      if (j % 2) return;
      ptx::store_shared(first.advanced(8 * i, Accumulator::column_offset(j)),
                        pack(result.at[i][j], result.at[i][j + 1]));
    });
  }

 private:
  // The shared address of a lane's element in the first 16x16 square of a tile. The addresses of its elements in the
  // other squares follow from this one cheaply.
  template <int kPitch>
  class LaneAddress {
   public:
    FASTMC_DEVICE LaneAddress(const Element (*tile)[kPitch], int row, int column)
        : address_(ptx::shared_address(&at(tile, row, column))) {}

    // Returns the address that lies `rows` and `columns` further on, each a multiple of 8. Tiles start at multiples of
    // 128 bytes, so the swizzle is one xor of the address, and the rest is a constant offset.
    FASTMC_DEVICE uint32_t advanced(int rows, int columns) const {
      constexpr int kSize = sizeof(Element);
      return (address_ ^ columns % 64 * kSize) + (rows * kPitch + columns / 64 * 64) * kSize;
    }

   private:
    uint32_t address_;
  };

  static FASTMC_DEVICE uint32_t pack(float low, float high) {
    if constexpr (std::is_same_v<Element, __half>) {
      const __half2 pair = __floats2half2_rn(low, high);
      return reinterpret_cast<const uint32_t&>(pair);
    } else {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
      return reinterpret_cast<const uint32_t&>(pair);
    }
  }

  // Columns 16n to 16n + 15 of `result` += a b.
  template <class Result, int kRowTiles>
  static FASTMC_DEVICE void mma_16_columns(Result& result, int n, const uint32_t (&a)[kRowTiles][4],
                                           const uint32_t (&b)[4]) {
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      float* upper = &result.at[2 * m][4 * n];
      float* lower = &result.at[2 * m + 1][4 * n];
      ptx::mma<Element>(upper[0], upper[1], lower[0], lower[1], a[m], b[0], b[1]);
      ptx::mma<Element>(upper[2], upper[3], lower[2], lower[3], a[m], b[2], b[3]);
    }
  }
};

}  // namespace fastmc::gpu
