// Addresses tensors, and moves tiles between global and shared memory.
//
// Aligned, contiguous rows move 16 bytes at a time. Any other layout moves element by element. The choice is a run-time
// branch, so that unusual layouts need no kernels of their own.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/params.h"

namespace fastmc::gpu {

struct Division {
  int quotient, remainder;
};

FASTMC_DEVICE Division divide(int number, Divisor divisor) {
  const uint32_t high = uint32_t(uint64_t(uint32_t(number)) * divisor.multiplier >> 32);
  const int quotient = int((uint32_t(number) + high) >> divisor.shift);
  return {quotient, number - quotient * divisor.value};
}

// Returns index * stride in 64 bits. An index is never negative, and treating it as unsigned halves the instructions.
FASTMC_DEVICE int64_t multiply_64(int index, int64_t stride) { return uint32_t(index) * stride; }

FASTMC_DEVICE int64_t offset_of(const Operand& tensor, int batch, int head, int row, int column = 0) {
  return multiply_64(batch, tensor.stride[0]) + multiply_64(head, tensor.stride[1]) +
         multiply_64(row, tensor.stride[2]) + multiply_64(column, tensor.stride[3]);
}

// Returns a query's index in a contiguous array [B,heads,L].
FASTMC_DEVICE int64_t row_index(const Params& params, int batch, int head, int query) {
  return multiply_64(params.queries, multiply_64(batch, uint32_t(params.heads)) + uint32_t(head)) + uint32_t(query);
}

// A bool entry of attn_mask converts to the bias that it adds to a score.
FASTMC_DEVICE float to_float(uint8_t flag) { return flag ? 0.f : -INFINITY; }
FASTMC_DEVICE float to_float(float number) { return number; }
FASTMC_DEVICE float to_float(__half number) { return __half2float(number); }
FASTMC_DEVICE float to_float(__nv_bfloat16 number) { return __bfloat162float(number); }

// Calls use(data) with the tensor's address as a pointer to its floating-point type.
template <class Use>
FASTMC_DEVICE void dispatch_float_dtype(const Operand& tensor, Use use) {
  if (tensor.dtype == DType::kFloat32) return use(static_cast<float*>(tensor.data));
  if (tensor.dtype == DType::kFloat16) return use(static_cast<__half*>(tensor.data));
  use(static_cast<__nv_bfloat16*>(tensor.data));
}

// Does the same for a tensor of the call's dtype, or of float32 if kMayBeFloat32. A tensor-core kernel knows the call's
// dtype at compile time, while an FMA kernel serves every dtype.
template <class T, bool kMayBeFloat32 = false, class Use>
FASTMC_DEVICE void dispatch_dtype(const Operand& tensor, Use use) {
  if constexpr (T::Math::kTensorCores) {
    if (kMayBeFloat32 && tensor.dtype == DType::kFloat32) return use(static_cast<float*>(tensor.data));
    use(static_cast<typename T::Element*>(tensor.data));
  } else {
    dispatch_float_dtype(tensor, use);
  }
}

// Does the same for attn_mask, which may be bool, float32 or of the call's dtype.
template <class T, class Use>
FASTMC_DEVICE void dispatch_mask_dtype(const Operand& mask, Use use) {
  if (mask.dtype == DType::kBool) return use(static_cast<uint8_t*>(mask.data));
  dispatch_dtype<T, true>(mask, use);
}

template <class Stored>
FASTMC_DEVICE void store_rounded(Stored& to, float value) {
  to = Stored(value);
}

// Returns a mask of the lowest `count` bits, with `count` clamped between 0 and kBits.
template <int kBits>
FASTMC_DEVICE uint64_t low_bits(int count) {
  const uint64_t low = ptx::low_bits(max(kBits < 32 ? min(count, kBits) : count, 0));
  static_assert(kBits <= 32 || kBits == 64);
  return kBits <= 32 ? low : low | uint64_t(ptx::low_bits(max(count - 32, 0))) << 32;
}

template <int kBits>
constexpr uint64_t kAllBits = ~uint64_t(0) >> (64 - kBits);

// The first row of a tile of consecutive rows in one head.
//
// The loaders below take any "row source" that has these two methods. GroupRows in decode.cuh is the other one.
struct TileOrigin {
  int batch, head, first;

  // Returns the offset of the tile's row `row` in the tensor, in elements.
  FASTMC_DEVICE int64_t row_offset(const Operand& tensor, int row) const {
    return offset_of(tensor, batch, head, first + row);
  }

  // Returns row_offset(tensor, row + count) - row_offset(tensor, row).
  FASTMC_DEVICE int64_t row_distance(const Operand& tensor, int /* row */, int count) const {
    return count * tensor.stride[2];
  }
};

// Says which entries of a matrix of up to 64 rows are read from memory.
struct ReadBounds {
  uint64_t rows;     // a bit for each row that is read
  int columns;       // the number of leading columns that are read
  float fill_value;  // the value of all other entries
};

// Reads a matrix element by element, and calls store(row, column, value) for every entry. kThreads threads take part,
// with neighbouring threads on neighbouring columns so that reads coalesce. Each thread issues up to eight loads before
// it uses any. `data` is the tensor's address, advanced to the matrix's first column.
template <int kRows, int kColumns, int kThreads, class Stored, class Source, class Store>
FASTMC_DEVICE void load_elements(const Stored* data, const Operand& tensor, const Source& source, ReadBounds bounds,
                                 Store store) {
  constexpr int kThreadColumns = kColumns < kThreads ? kColumns : kThreads, kThreadRows = kThreads / kThreadColumns;
  constexpr int kInFlight = kRows / kThreadRows < 8 ? kRows / kThreadRows : 8;
  static_assert(kRows % (kInFlight * kThreadRows) == 0 && kColumns % kThreadColumns == 0);
  const uint32_t thread = ptx::thread_index();
  const int first_row = int(thread % kThreads / kThreadColumns);
#pragma unroll 1
  for (int column = int(thread % kThreadColumns); column < kColumns; column += kThreadColumns) {
    const Stored* from = data + source.row_offset(tensor, first_row) + column * tensor.stride[3];
#pragma unroll 1
    for (int row = first_row; row < kRows; row += kInFlight * kThreadRows) {
      const uint64_t readable = column < bounds.columns ? bounds.rows >> row : 0;
      Stored stored[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (readable >> k * kThreadRows & 1) stored[k] = *from;
        from += source.row_distance(tensor, row + k * kThreadRows, kThreadRows);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        store(row + k * kThreadRows, column, readable >> k * kThreadRows & 1 ? to_float(stored[k]) : bounds.fill_value);
      }
    }
  }
}

// The threads' layout for 16-byte loads and stores: one pass of the block covers kPassRows whole rows of a tile.
template <class T>
struct VectorLayout {
  static constexpr int kThreadsPerRow = T::kWidth / T::kVectorSize, kPassRows = T::kThreads / kThreadsPerRow;
  static_assert(T::kThreads % kThreadsPerRow == 0 && kPassRows <= 32);

  static FASTMC_DEVICE int row() { return int(ptx::thread_index() / kThreadsPerRow); }
  static FASTMC_DEVICE int column() { return int(ptx::thread_index() % kThreadsPerRow) * T::kVectorSize; }
};

// The block starts to load the rows whose bits are set in `kept`, and fills the rest of the tile with zeros, so padding
// is never read. The tile may be used after wait_for_tiles.
template <class T, int kRows, class Source>
FASTMC_DEVICE void load_rows(typename T::Row* tile, const Operand& tensor, uint64_t kept, const Source& source) {
  using Element = typename T::Element;
  using Layout = VectorLayout<T>;
  static_assert(kRows <= 64 && (kRows < Layout::kPassRows || kRows % Layout::kPassRows == 0));
  if (tensor.vectorised) {
    const int row = Layout::row(), column = Layout::column();
    if (kRows < Layout::kPassRows && row >= kRows) return;
    const uint32_t own_bit = column < tensor.columns ? 1u << row : 0;
    const Element* from = static_cast<const Element*>(tensor.data) + source.row_offset(tensor, row) + column;
#pragma unroll
    for (int pass = 0; pass < kRows; pass += Layout::kPassRows) {
      ptx::copy_async(&T::Math::at(tile, row + pass, column), from, uint32_t(kept >> pass) & own_bit);
      from += source.row_distance(tensor, row + pass, Layout::kPassRows);
    }
  } else {
    dispatch_dtype<T>(tensor, [&](const auto* data) {
      load_elements<kRows, T::kWidth, T::kThreads>(
          data, tensor, source, ReadBounds{kept, tensor.columns, 0.f},
          [&](int row, int column, float value) { T::Math::at(tile, row, column) = Element(value); });
    });
  }
}

// The block writes its tile of a result, up to but excluding row `end`. The values pass through `tile` in shared
// memory, so that the writes coalesce. No thread may still be using `tile`.
template <class T>
FASTMC_DEVICE void store_rows(const typename T::Accumulator& result, typename T::Row* tile, const Operand& tensor,
                              TileOrigin origin, int end) {
  using Layout = VectorLayout<T>;
  T::Math::store(result, tile + T::first_warp_row(), T::warp_in_row() * T::kWarpWidth);
  __syncthreads();
  const int rows = min(T::kBlockRows, end - origin.first);
  if (tensor.vectorised) {
    const int first_row = Layout::row(), column = Layout::column();
    auto* to = static_cast<typename T::Element*>(tensor.data) + origin.row_offset(tensor, first_row) + column;
    if (column >= tensor.columns) return;
#pragma unroll 2
    for (int row = first_row; row < rows; row += Layout::kPassRows) {
      *reinterpret_cast<uint4*>(to) = reinterpret_cast<const uint4&>(T::Math::at(tile, row, column));
      to += Layout::kPassRows * tensor.stride[2];
    }
  } else {
    dispatch_dtype<T>(tensor, [&](auto* data) {
#pragma unroll 2
      for (unsigned index = ptx::thread_index(); int(index) < rows * T::kWidth; index += T::kThreads) {
        const int row = int(index / T::kWidth), column = int(index % T::kWidth);
        if (column >= tensor.columns) continue;
        store_rounded(data[origin.row_offset(tensor, row) + column], to_float(T::Math::at(tile, row, column)));
      }
    });
  }
}

// Waits until every thread can see every tile that the block has started to load. This is a block-wide barrier.
FASTMC_DEVICE void wait_for_tiles() {
  ptx::wait_for_copies();
  __syncthreads();
}

}  // namespace fastmc::gpu
