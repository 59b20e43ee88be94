// Moves tiles between global and shared memory.
//
// Aligned rows move 16 bytes at a time. Everything else goes element by element, on a branch
// taken at run time, so that odd layouts add no kernels.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/problem.h"

namespace fastmc::gpu {

struct Division {
  int quotient, remainder;
};

FASTMC_DEVICE Division divide(int number, Divisor divisor) {
  const uint32_t high = uint32_t(uint64_t(uint32_t(number)) * divisor.multiplier >> 32);
  const int quotient = int((uint32_t(number) + high) >> divisor.shift);
  return {quotient, number - quotient * divisor.value};
}

// An index is never negative, and saying so halves the instructions of the product.
FASTMC_DEVICE int64_t times(int index, int64_t stride) { return uint32_t(index) * stride; }

FASTMC_DEVICE int64_t offset_of(const Operand& tensor, int batch, int head, int row, int column = 0) {
  return times(batch, tensor.stride[0]) + times(head, tensor.stride[1]) + times(row, tensor.stride[2]) +
         times(column, tensor.stride[3]);
}

// A query's place in an array [B,heads,L].
FASTMC_DEVICE int64_t row_index(const Problem& problem, int batch, int head, int query) {
  return times(problem.queries, times(batch, uint32_t(problem.heads)) + uint32_t(head)) + uint32_t(query);
}

// A flag of attn_mask counts as what it adds to a score.
FASTMC_DEVICE float value_of(uint8_t flag) { return flag ? 0.f : -INFINITY; }
FASTMC_DEVICE float value_of(float number) { return number; }
FASTMC_DEVICE float value_of(__half number) { return __half2float(number); }
FASTMC_DEVICE float value_of(__nv_bfloat16 number) { return __bfloat162float(number); }

// Calls use(data) with the typed address of a floating tensor.
template <class Use>
FASTMC_DEVICE void with_any_data(const Operand& tensor, Use use) {
  if (tensor.dtype == DType::kFloat32) return use(static_cast<float*>(tensor.data));
  if (tensor.dtype == DType::kFloat16) return use(static_cast<__half*>(tensor.data));
  use(static_cast<__nv_bfloat16*>(tensor.data));
}

// The same for a tensor of the call's dtype, or perhaps of float32 if kWide. Only the FMA kernels serve
// more than one dtype.
template <class T, bool kWide = false, class Use>
FASTMC_DEVICE void with_data(const Operand& tensor, Use use) {
  if constexpr (T::Math::kTensorCores) {
    if (kWide && tensor.dtype == DType::kFloat32) return use(static_cast<float*>(tensor.data));
    use(static_cast<typename T::Element*>(tensor.data));
  } else {
    with_any_data(tensor, use);
  }
}

// The same for attn_mask, which may also be bool.
template <class T, class Use>
FASTMC_DEVICE void with_mask_data(const Operand& mask, Use use) {
  if (mask.dtype == DType::kBool) return use(static_cast<uint8_t*>(mask.data));
  with_data<T, true>(mask, use);
}

template <class Stored>
FASTMC_DEVICE void round_into(Stored& to, float value) {
  to = Stored(value);
}

// The lowest `count` of kBits bits, for any count.
template <int kBits>
FASTMC_DEVICE uint64_t low_bits(int count) {
  const uint64_t low = ptx::low_bits(max(kBits < 32 ? min(count, kBits) : count, 0));
  static_assert(kBits <= 32 || kBits == 64);
  return kBits <= 32 ? low : low | uint64_t(ptx::low_bits(max(count - 32, 0))) << 32;
}

template <int kBits>
constexpr uint64_t kAllBits = ~uint64_t(0) >> (64 - kBits);

// A source of rows says where they lie in a tensor. These are some of one head's, in order.
struct Place {
  int batch, head, first;

  FASTMC_DEVICE int64_t start(const Operand& tensor, int row) const {
    return offset_of(tensor, batch, head, first + row);
  }

  // start(tensor, row + count) - start(tensor, row)
  FASTMC_DEVICE int64_t distance(const Operand& tensor, int /* row */, int count) const {
    return count * tensor.stride[2];
  }
};

// Which entries of a matrix of up to 64 rows are to be read, and what stands in for the others.
struct Extent {
  uint64_t rows;  // a bit for each
  int columns;
  float filler;
};

// kThreads threads, neighbours on neighbouring columns, call put(row, column, value) for all of a matrix.
// `data` is the tensor's address, moved to the matrix's first column.
template <int kRows, int kColumns, int kThreads, class Stored, class Source, class Put>
FASTMC_DEVICE void gather(const Stored* data, const Operand& tensor, const Source& source, Extent extent, Put put) {
  constexpr int kAcross = kColumns < kThreads ? kColumns : kThreads, kDown = kThreads / kAcross;
  constexpr int kInFlight = kRows / kDown < 8 ? kRows / kDown : 8;
  static_assert(kRows % (kInFlight * kDown) == 0 && kColumns % kAcross == 0);
  const uint32_t thread = ptx::thread_index();
  const int first_row = int(thread % kThreads / kAcross);
#pragma unroll 1
  for (int column = int(thread % kAcross); column < kColumns; column += kAcross) {
    const Stored* from = data + source.start(tensor, first_row) + column * tensor.stride[3];
#pragma unroll 1
    for (int row = first_row; row < kRows; row += kInFlight * kDown) {
      const uint64_t real = column < extent.columns ? extent.rows >> row : 0;
      Stored stored[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (real >> k * kDown & 1) stored[k] = *from;
        from += source.distance(tensor, row + k * kDown, kDown);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        put(row + k * kDown, column, real >> k * kDown & 1 ? value_of(stored[k]) : extent.filler);
      }
    }
  }
}

// A block's threads cover kPassRows rows of a tile at once, with 16 bytes each.
template <class T>
struct VectorLayout {
  static constexpr int kPerRow = T::kWidth / T::kVector, kPassRows = T::kThreads / kPerRow;
  static_assert(T::kThreads % kPerRow == 0 && kPassRows <= 32);

  static FASTMC_DEVICE int row() { return int(ptx::thread_index() / kPerRow); }
  static FASTMC_DEVICE int column() { return int(ptx::thread_index() % kPerRow) * T::kVector; }
};

// The block starts to fill a tile with the rows whose bits are set in `kept`. All else is zeros, so
// whatever lies in the padding is never read.
template <class T, int kRows, class Source>
FASTMC_DEVICE void load_rows(typename T::Row* tile, const Operand& tensor, uint64_t kept, const Source& source) {
  using Element = typename T::Element;
  using Layout = VectorLayout<T>;
  static_assert(kRows <= 64 && (kRows < Layout::kPassRows || kRows % Layout::kPassRows == 0));
  if (tensor.vectors) {
    const int row = Layout::row(), column = Layout::column();
    if (kRows < Layout::kPassRows && row >= kRows) return;
    const uint32_t own_bit = column < tensor.columns ? 1u << row : 0;
    const Element* from = static_cast<const Element*>(tensor.data) + source.start(tensor, row) + column;
#pragma unroll
    for (int pass = 0; pass < kRows; pass += Layout::kPassRows) {
      ptx::copy_async(&T::Math::at(tile, row + pass, column), from, uint32_t(kept >> pass) & own_bit);
      from += source.distance(tensor, row + pass, Layout::kPassRows);
    }
  } else {
    with_data<T>(tensor, [&](const auto* data) {
      gather<kRows, T::kWidth, T::kThreads>(
          data, tensor, source, Extent{kept, tensor.columns, 0.f},
          [&](int row, int column, float value) { T::Math::at(tile, row, column) = Element(value); });
    });
  }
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
  if (tensor.vectors) {
    const int first_row = Layout::row(), column = Layout::column();
    auto* to = static_cast<typename T::Element*>(tensor.data) + place.start(tensor, first_row) + column;
    if (column >= tensor.columns) return;
#pragma unroll 2
    for (int row = first_row; row < rows; row += Layout::kPassRows) {
      *reinterpret_cast<uint4*>(to) = reinterpret_cast<const uint4&>(T::Math::at(tile, row, column));
      to += Layout::kPassRows * tensor.stride[2];
    }
  } else {
    with_data<T>(tensor, [&](auto* data) {
#pragma unroll 2
      for (unsigned index = ptx::thread_index(); int(index) < rows * T::kWidth; index += T::kThreads) {
        const int row = int(index / T::kWidth), column = int(index % T::kWidth);
        if (column >= tensor.columns) continue;
        round_into(data[place.start(tensor, row) + column], value_of(T::Math::at(tile, row, column)));
      }
    });
  }
}

// After this, every thread sees every tile that the block has started to load.
FASTMC_DEVICE void wait_for_tiles() {
  ptx::wait_for_copies();
  __syncthreads();
}

}  // namespace fastmc::gpu
