// A block is a vector's worth of the right operand's rows. Each tile of the left's rows passes over it a few rows
// at a time, with the depth across the lanes, and the lanes are summed at the end.
#include "cpu/kernels/dot_rows.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr int kTogether = 4;  // rows of the right operand in a tile
#if defined(FASTMC_AVX512) || defined(__aarch64__)
constexpr int kTallest = 6;
#elif defined(FASTMC_AVX2)
constexpr int kTallest = 3;
#else
constexpr int kTallest = 2;
#endif

struct Block {
  const float* rows[kLanes];    // past the last, they repeat it
  const float* coming[kLanes];  // the next block's, which are fetched during this one's arithmetic
  int64_t count, depth;
  int fetched;
};

template <int kRows>
void tile(Block& block, Matrix left, Matrix result, Matrix addend) {
  const int64_t whole = block.depth / kLanes * kLanes, rest = block.depth - whole;
  Vec products[kRows][kLanes];
  for (int first = 0; first < kLanes; first += kTogether) {
    Vec sums[kRows][kTogether] = {};
    if (first < block.count) {
      const float* right[kTogether];
      for (int c = 0; c < kTogether; ++c) right[c] = block.rows[first + c];
      const auto add_products = [&](int64_t i, auto... count) __attribute__((always_inline)) {
        Vec x[kRows];
        FASTMC_UNROLL
        for (int r = 0; r < kRows; ++r) x[r] = load(left[r] + i, count...);
        FASTMC_UNROLL
        for (int c = 0; c < kTogether; ++c) {
          Vec y = load(right[c] + i, count...);
          if constexpr (kRows > 1) keep_in_register(y);
          FASTMC_UNROLL
          for (int r = 0; r < kRows; ++r) sums[r][c] += x[r] * y;
        }
      };
      const float* coming = block.coming[block.fetched++ % kLanes];
      for (int64_t i = 0; i < whole; i += kLanes) {
        if constexpr (kRows > 2) __builtin_prefetch(coming + i, 0, 2);
        add_products(i);
      }
      if (rest) add_products(whole, rest);
    }
    FASTMC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FASTMC_UNROLL
      for (int c = 0; c < kTogether; ++c) products[r][first + c] = sums[r][c];
    }
  }
  for (int r = 0; r < kRows; ++r) {
    const Vec sums = row_sums(products[r]);
    store(result[r], addend.data ? sums + load(addend[r]) : sums);
  }
}

template <size_t... index>
FASTMC_INLINE void tiles(Block& block, int64_t rows, Matrix left, Matrix result, Matrix addend,
                         std::index_sequence<index...>) {
  static constexpr void (*kByHeight[])(Block&, Matrix, Matrix, Matrix) = {nullptr, tile<index + 1>...};
  const int64_t count = ceil_div(rows, kTallest);
  for (int64_t row = 0, done = 0; done < count; ++done) {
    const int64_t height = count == 1 ? rows : ceil_div(rows - row, count - done);
    kByHeight[height](block, left.from_row(row), result.from_row(row), addend.data ? addend.from_row(row) : addend);
    row += height;
  }
}

}  // namespace

void dot_rows(const Shape& shape, Matrix left, const Plane& right, const Positions& rows, Matrix result,
              Matrix addend) {
  if (shape.columns == 0) return;
  Scratch scratch;
  const Matrix copy = right.has_float_rows() ? Matrix{} : new_matrix(kLanes, shape.depth, scratch);
  const auto row_of = [=](int64_t column) {
    return reinterpret_cast<const float*>(right.row(rows[smaller(column, shape.columns - 1)]));
  };
  Block block;
  block.depth = shape.depth;
  for (int64_t first = 0; first < shape.columns; first += kLanes) {
    block.count = smaller(kLanes, shape.columns - first);
    block.fetched = 0;
    if (copy.data) read(right, rows.slice(first, kLanes), shape.depth, copy);
    for (int c = 0; c < kLanes; ++c) {
      block.rows[c] = copy.data ? copy[smaller(c, block.count - 1)] : row_of(first + c);
      if (shape.rows > 2) block.coming[c] = row_of(first + kLanes + c);
    }
    tiles(block, shape.rows, left, result.from_column(first), addend.data ? addend.from_column(first) : addend,
          std::make_index_sequence<kTallest>());
  }
}

}  // namespace fastmc::FASTMC_ISA
