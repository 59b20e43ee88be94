// Moves tiles between global and shared memory.
//
// Aligned rows move 16 bytes at a time. Everything else goes element by element through `gather` and
// `write`, which take the dtype at run time, so that odd layouts add no kernels.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/problem.h"

namespace fastmc::gpu {

constexpr int64_t kNowhere = -1;

FASTMC_DEVICE int64_t offset_of(const Operand& tensor, int batch, int head, int row, int column = 0) {
  return batch * tensor.stride[0] + head * tensor.stride[1] + row * tensor.stride[2] + column * tensor.stride[3];
}

// A query's place in an array [B,heads,L].
FASTMC_DEVICE int64_t row_index(const Problem& problem, int batch, int head, int query) {
  return (int64_t(batch) * problem.heads + head) * problem.queries + query;
}

FASTMC_DEVICE uint32_t read_bits(const Operand& tensor, int64_t offset) {
  if (tensor.dtype == DType::kFloat32) return static_cast<const uint32_t*>(tensor.data)[offset];
  if (tensor.dtype == DType::kBool) return static_cast<const uint8_t*>(tensor.data)[offset];
  return static_cast<const uint16_t*>(tensor.data)[offset];
}

// A bool becomes what it adds to a score.
FASTMC_DEVICE float value_of(uint32_t bits, DType dtype) {
  if (dtype == DType::kBool) return bits ? 0.f : -INFINITY;
  if (dtype == DType::kFloat16) return __half2float(__ushort_as_half(uint16_t(bits)));
  return __uint_as_float(dtype == DType::kBFloat16 ? bits << 16 : bits);
}

FASTMC_DEVICE float read(const Operand& tensor, int64_t offset) {
  return value_of(read_bits(tensor, offset), tensor.dtype);
}

FASTMC_DEVICE void write(const Operand& tensor, int64_t offset, float value) {
  if (tensor.dtype == DType::kFloat32) {
    static_cast<float*>(tensor.data)[offset] = value;
  } else if (tensor.dtype == DType::kFloat16) {
    static_cast<__half*>(tensor.data)[offset] = __float2half_rn(value);
  } else {
    static_cast<__nv_bfloat16*>(tensor.data)[offset] = __float2bfloat16_rn(value);
  }
}

// kThreads threads call put(row, column, value) for a whole matrix. The value lies at locate(row, column),
// or is `filler` if that is kNowhere.
template <int kRows, int kColumns, int kThreads, class Locate, class Put>
FASTMC_DEVICE void gather(const Operand& tensor, int thread, float filler, Locate locate, Put put) {
  constexpr int kEach = kRows * kColumns / kThreads;
  constexpr int kInFlight = kEach < 4 ? kEach : 4;
  static_assert(kRows * kColumns % (kInFlight * kThreads) == 0);
#pragma unroll 1
  for (unsigned first = thread; first < kRows * kColumns; first += kInFlight * kThreads) {
    uint32_t bits[kInFlight] = {};
    bool found[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const unsigned index = first + k * kThreads;
      const int64_t offset = locate(int(index / kColumns), int(index % kColumns));
      found[k] = offset != kNowhere;
      if (found[k]) bits[k] = read_bits(tensor, offset);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const unsigned index = first + k * kThreads;
      put(int(index / kColumns), int(index % kColumns), found[k] ? value_of(bits[k], tensor.dtype) : filler);
    }
  }
}

// A block's threads cover kPassRows rows of a tile at once, with 16 bytes each.
template <class T>
struct VectorLayout {
  static constexpr int kPerRow = T::kWidth / T::kVector, kPassRows = T::kThreads / kPerRow;
  static_assert(T::kThreads % kPerRow == 0);

  static FASTMC_DEVICE int row() { return int(threadIdx.x / kPerRow); }
  static FASTMC_DEVICE int column() { return int(threadIdx.x % kPerRow) * T::kVector; }
};

// The block starts to fill a tile. Row r comes from the offset row_start(r) if bit r of `kept` is set. All
// else is zeros, so whatever lies in the padding is never read.
template <class T, int kRows, class RowStart>
FASTMC_DEVICE void load_scattered_rows(typename T::Row* tile, const Operand& tensor, uint64_t kept,
                                       RowStart row_start) {
  using Element = typename T::Element;
  using Layout = VectorLayout<T>;
  static_assert(kRows <= 64 && (kRows < Layout::kPassRows || kRows % Layout::kPassRows == 0));
  if (tensor.vectors) {
    const int row = Layout::row(), column = Layout::column();
    const uint64_t real = column < tensor.columns ? kept >> row : 0;
    if (kRows < Layout::kPassRows && row >= kRows) return;
#pragma unroll
    for (int pass = 0; pass < kRows; pass += Layout::kPassRows) {
      const Element* from = static_cast<const Element*>(tensor.data) + column + row_start(row + pass);
      ptx::copy_async(&tile[row + pass][column], from, real >> pass & 1);
    }
  } else {
    gather<kRows, T::kWidth, T::kThreads>(
        tensor, int(threadIdx.x), 0.f,
        [&](int row, int column) {
          return (kept >> row & 1) && column < tensor.columns ? row_start(row) + column * tensor.stride[3] : kNowhere;
        },
        [&](int row, int column, float value) { tile[row][column] = Element(value); });
  }
}

// A run of one head's rows.
struct Place {
  int batch, head, first;
};

template <class T, int kRows>
FASTMC_DEVICE void load_rows(typename T::Row* tile, const Operand& tensor, uint64_t kept, Place place) {
  const int64_t start = offset_of(tensor, place.batch, place.head, place.first);
  load_scattered_rows<T, kRows>(tile, tensor, kept, [&](int row) { return start + row * tensor.stride[2]; });
}

// The block writes its rows of a result that has `length` of them. They pass through `tile`, which no
// thread may still be using, so that neighbouring threads write neighbouring bytes.
template <class T>
FASTMC_DEVICE void store_rows(const typename T::Sums& sums, typename T::Row* tile, const Operand& tensor, Place place,
                              int length) {
  using Layout = VectorLayout<T>;
  T::Math::put(sums, tile + T::first_warp_row(), T::share() * T::kWarpWidth);
  __syncthreads();
  const int rows = min(T::kRows, length - place.first);
  const int64_t start = offset_of(tensor, place.batch, place.head, place.first);
  if (tensor.vectors) {
    const int column = Layout::column();
    auto* to = static_cast<typename T::Element*>(tensor.data) + start + column;
    if (column >= tensor.columns) return;
#pragma unroll 2
    for (int row = Layout::row(); row < rows; row += Layout::kPassRows) {
      *reinterpret_cast<uint4*>(to + row * tensor.stride[2]) = *reinterpret_cast<const uint4*>(&tile[row][column]);
    }
  } else {
#pragma unroll 1
    for (int index = int(threadIdx.x); index < rows * T::kWidth; index += T::kThreads) {
      const int row = index / T::kWidth, column = index % T::kWidth;
      if (column < tensor.columns) write(tensor, start + row * tensor.stride[2] + column, float(tile[row][column]));
    }
  }
}

// After this, every thread sees every tile that the block has started to load.
FASTMC_DEVICE void wait_for_tiles() {
  ptx::wait_for_copies();
  __syncthreads();
}

}  // namespace fastmc::gpu
