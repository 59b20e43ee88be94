// Data that is spread over the registers of one warp, and the reductions and shuffles that work on it.
#pragma once

#include <cmath>

#include "cuda/ptx.cuh"

#define FASTMC_DEVICE __device__ __forceinline__

namespace fastmc::gpu {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;
// Dot products outside the tensor cores are summed in parts of this many terms. One long chain would round much worse.
constexpr int kTermsPerSum = 16;

FASTMC_DEVICE int lane() { return int(ptx::thread_index() % kWarpSize); }
FASTMC_DEVICE int warp() { return int(ptx::thread_index() / kWarpSize); }

struct Sum {
  FASTMC_DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Max {
  FASTMC_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Min {
  FASTMC_DEVICE int operator()(int a, int b) const { return min(a, b); }
};

// A butterfly all-reduce within each group of kLanes lanes that lie kStride apart. Every lane gets its group's result.
template <int kLanes = kWarpSize, int kStride = 1, class Value, class Combine>
FASTMC_DEVICE Value reduce_lanes(Value value, Combine combine) {
#pragma unroll
  for (int distance = kStride; distance < kLanes * kStride; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// From sm_80 on, one instruction does the work of five shuffles.
FASTMC_DEVICE int warp_min(int value) {
  if constexpr (ptx::kAmpere) return ptx::reduce_min(value);
  return reduce_lanes(value, Min());
}
FASTMC_DEVICE int warp_max(int value) { return -warp_min(-value); }

// A float32 matrix [kWarpRows,kWarpColumns] in the registers of one warp.
//
// kLanesPerRow lanes share each row, and take turns to hold runs of kRun adjacent columns. Their lane numbers lie
// kLaneStride apart. With 4 neighbouring lanes and runs of 2, this is the layout of mma's accumulators.
template <int kWarpRows, int kWarpColumns, int kLanesPerRow, int kRun, int kLaneStride = 1>
struct Fragment {
  static constexpr int kLanes = kLanesPerRow;
  // One thread holds kRows by kColumns entries.
  static constexpr int kRows = kWarpRows * kLanes / kWarpSize;
  static constexpr int kColumns = kWarpColumns / kLanes;
  static_assert(kRows >= 1 && kColumns >= kRun);

  float at[kRows][kColumns] = {};

  // This thread's at[i][j] is entry (row(i), column(j)) of the warp's matrix.
  static FASTMC_DEVICE int row(int i) {
    return lane() / (kLanes * kLaneStride) * kLaneStride + lane() % kLaneStride + i * (kWarpSize / kLanes);
  }
  static FASTMC_DEVICE int column(int j) { return first_column() + column_offset(j); }
  static FASTMC_DEVICE int first_column() { return lane() / kLaneStride % kLanes * kRun; }
  static FASTMC_DEVICE int column_offset(int j) { return j / kRun * kRun * kLanes + j % kRun; }

  // An all-reduce over the lanes that share a row.
  template <class Combine>
  static FASTMC_DEVICE float reduce_row(float value, Combine combine) {
    return reduce_lanes<kLanes, kLaneStride>(value, combine);
  }

  // Calls visit(i, j) for each of this thread's entries.
  template <class Visit>
  static FASTMC_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) visit(i, j);
    }
  }

  // Multiplies this thread's row i by `factor`. A factor of 0 clears the row, even if it holds NaN.
  FASTMC_DEVICE void scale_or_clear(int i, float factor) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) at[i][j] = factor == 0 ? 0.f : at[i][j] * factor;
  }
};

// A vector of kCount values in the registers of one warp, with one value for each row or column of a fragment. Lane l
// holds values l, l + 32 and so on. If there are fewer values than lanes, they repeat.
template <class Value, int kCount>
class LaneVector {
 public:
  // Sets value k to source(k).
  template <class Source>
  FASTMC_DEVICE void fill(Source source) {
#pragma unroll
    for (int word = 0; word < kWords; ++word) values_[word] = source(word * kWarpSize + lane() % kCount);
  }

  // Returns the value that this lane holds.
  FASTMC_DEVICE Value own() const {
    static_assert(kWords == 1);
    return values_[0];
  }

  // The whole warp must call the remaining methods together.

  // Returns a mask whose bit k tells whether value k passes the test. Bits from kCount on repeat the earlier ones.
  template <class Test>
  FASTMC_DEVICE uint64_t ballot(Test test) const {
    uint64_t bits = 0;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      bits |= uint64_t(__ballot_sync(kAllLanes, test(values_[word]))) << word * kWarpSize;
    }
    return bits;
  }

  // These return the value for this thread's row i, or column j, of a fragment of type `Layout`.
  template <class Layout>
  FASTMC_DEVICE Value at_row(int i) const {
    return __shfl_sync(kAllLanes, own(), Layout::row(i));
  }
  template <class Layout>
  FASTMC_DEVICE Value at_column(int j) const {
    const int offset = Layout::column_offset(j);
    return __shfl_sync(kAllLanes, values_[offset / kWarpSize], Layout::first_column() + offset % kWarpSize);
  }

 private:
  static constexpr int kWords = (kCount + kWarpSize - 1) / kWarpSize;
  Value values_[kWords] = {};
};

// A warp's private piece of shared memory, through which a score tile changes its layout among the lanes.
template <int kWarpRows, int kWarpColumns>
struct alignas(16) Scratch {
  float at[kWarpRows][kWarpColumns + 8];  // the padding spreads the rows over the banks

  // The first barrier lets every lane finish reading the previous contents.
  template <class Source>
  FASTMC_DEVICE void store(const Source& from) {
    __syncwarp();
    Source::for_each([&](int i, int j) { at[Source::row(i)][Source::column(j)] = from.at[i][j]; });
    __syncwarp();
  }
};

}  // namespace fastmc::gpu
