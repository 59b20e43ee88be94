// Matrix products whose right operand is packed in *strips*, the layout that all the narrow formats share.
//
// A strip holds 16 columns. It is a sequence of *lines* of 16 four-byte *words*, one word for each column. A word holds
// one float32, two half-precision values or four int8 values, which are consecutive along the depth. So one line is an
// AVX-512 operand, and 16 lines are an AMX tile. The layout is the same for every instruction set and thread count.
//
// Words are stored in matrices of floats, which only carry their bits.
#pragma once

#include "cpu/matmul/gemm.h"

namespace fastmc::FASTMC_ISA {

constexpr int64_t kStripColumns = 16;

// A Matrix of strips has one strip in each row. In these products, a shape's depth counts words.
inline Matrix from_line(Matrix strips, int64_t line) { return strips.from_column(line * kStripColumns); }

inline Matrix new_strips(int64_t columns, int64_t lines, Scratch& scratch) {
  return new_matrix(ceil_div(columns, kStripColumns), lines * kStripColumns, scratch);
}

// An Arithmetic says how to multiply by one kind of word. The left operand has kParts floats for each word:
//
//   Sum                            the type of the running sums: Vec or Ints
//   kParts                         the multiplications that one word takes
//   decode(line, column, part)     one part of the kLanes words that start at `column`
//   add(sum, left, right)          returns sum + left * right
namespace strip_kernel {

constexpr int kVectorsPerStrip = kStripColumns / kLanes;

// A tile is up to kMaxRows by kVectors. With up to kWideRows rows it is twice as wide, to have enough independent sums.
#if defined(FASTMC_AVX512) || defined(__aarch64__)
constexpr int kVectors = 4, kMaxRows = 6, kWideRows = 2;
#elif defined(FASTMC_AVX2)
constexpr int kVectors = 2, kMaxRows = 6, kWideRows = 2;
#else
constexpr int kVectors = kVectorsPerStrip < 4 ? 4 : kVectorsPerStrip, kMaxRows = 2, kWideRows = 1;
#endif

struct Tile {
  int64_t words;
  Matrix left, right, result, addend;
  const float* upcoming;  // a strip to prefetch
};

template <class Arithmetic, int kRows, int kWidth>
void run_tile(const Tile& tile) {
  prefetch_distant_rows<kRows, kWidth>(tile.result);
  typename Arithmetic::Sum sums[kRows][kWidth] = {};
  const int64_t left_stride = tile.left.stride, strip_stride = tile.right.stride;
  const float *left = tile.left.data, *line = tile.right.data;
  const intptr_t ahead = reinterpret_cast<intptr_t>(tile.upcoming) - reinterpret_cast<intptr_t>(line);
  for (int64_t k = tile.words; k > 0; --k, line += kStripColumns) {
    if (kRows > kWideRows) __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<intptr_t>(line) + ahead), 0, 2);
    FASTMC_UNROLL
    for (int part = 0; part < Arithmetic::kParts; ++part, ++left) {
      Vec columns[kWidth];
      FASTMC_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        columns[v] =
            Arithmetic::decode(line + v / kVectorsPerStrip * strip_stride, v % kVectorsPerStrip * kLanes, part);
      }
      FASTMC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec factor = splat_bits(left + r * left_stride);
        FASTMC_UNROLL
        for (int v = 0; v < kWidth; ++v) sums[r][v] = Arithmetic::add(sums[r][v], factor, columns[v]);
      }
    }
  }
  const Matrix result = tile.result, addend = tile.addend;
  FASTMC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FASTMC_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      const Vec sum = Vec(sums[r][v]);
      store(result[r] + v * kLanes, addend.data ? sum + load(addend[r] + v * kLanes) : sum);
    }
  }
}

using Kernel = void (*)(const Tile&);

template <class Arithmetic, int kWidth, size_t... row>
Kernel kernel_of(int64_t rows, std::index_sequence<row...>) {
  static constexpr Kernel kByRows[] = {nullptr, run_tile<Arithmetic, row + 1, kWidth>...};
  return kByRows[rows];
}

template <class Arithmetic, int kWidth = kVectors>
Kernel kernel_of(int64_t rows, int64_t width) {
  if (width > kVectors) return kernel_of<Arithmetic, 2 * kVectors>(rows, std::make_index_sequence<kWideRows>());
  if constexpr (kWidth > 1) {
    if (width < kWidth) return kernel_of<Arithmetic, kWidth - 1>(rows, width);
  }
  return kernel_of<Arithmetic, kWidth>(rows, std::make_index_sequence<kMaxRows>());
}

// Returns the width of the next tile. One of a single vector is slow, so the last two share their columns if they can.
inline int64_t next_width(int64_t rows, int64_t vectors) {
  if (rows <= kWideRows && vectors >= 2 * kVectors) return 2 * kVectors;
  if (kVectorsPerStrip == 1 && vectors > kVectors && vectors < 2 * kVectors) return (vectors + 1) / 2;
  return smaller(vectors, kVectors);
}

}  // namespace strip_kernel

// result = left * right + addend, with the columns rounded up to whole vectors. Integer sums are stored as they are,
// and take no addend. An entry's bits do not depend on the other rows or columns.
template <class Arithmetic>
void multiply_strips(const GemmShape& shape, Matrix left, Matrix right, Matrix result, Matrix addend) {
  using namespace strip_kernel;
  const int64_t vectors = ceil_div(shape.columns, kLanes), tiles = ceil_div(shape.rows, kMaxRows);
  for (int64_t first = 0, width; first < vectors; first += width) {
    width = next_width(shape.rows, vectors - first);
    const Matrix strips = right.from_row(first / kVectorsPerStrip);
    const int64_t column = first * kLanes, strip_count = ceil_div(width, kVectorsPerStrip);
    for (int64_t row = 0, index = 0, height; index < tiles; ++index, row += height) {
      height = shape.rows - row > 2 * kMaxRows ? kMaxRows
               : index + 1 < tiles             ? (shape.rows - row) / 2
                                               : shape.rows - row;
      // The first tile brings these strips into the cache. Each later one prefetches one of the next strips.
      const int64_t upcoming = first + width < vectors ? strip_count + (index + strip_count - 1) % strip_count : 0;
      kernel_of<Arithmetic>(height,
                            width)({shape.depth, left.from_row(row), strips, result.from_row(row).from_column(column),
                                    addend.data ? addend.from_row(row).from_column(column) : addend,
                                    strips[smaller(upcoming, (vectors - first - 1) / kVectorsPerStrip)]});
    }
  }
}

}  // namespace fastmc::FASTMC_ISA
