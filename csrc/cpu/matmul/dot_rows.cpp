// The right operand is taken in blocks of kLanes rows, each of which gives one vector of every result row. A register
// tile multiplies up to kMaxLeftRows left rows by kRightRows rows of the block, with the depth across the lanes. The
// lanes are summed at the end, for the whole block at once.
#include "cpu/matmul/dot_rows.h"

#include "cpu/vector/halves.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr int kRightRows = 4;  // rows of the right operand in a tile
#if defined(FASTMC_AVX512) || defined(__aarch64__)
constexpr int kMaxLeftRows = 6;
#elif defined(FASTMC_AVX2)
constexpr int kMaxLeftRows = 3;
#else
constexpr int kMaxLeftRows = 2;
#endif

struct Block {
  const char* rows[kLanes];       // entries past `count` repeat the last row
  const char* next_rows[kLanes];  // the next block's rows, prefetched during this block's arithmetic
  int64_t count, depth;
  int prefetched;  // how many of `next_rows` have been prefetched
};

template <class Row, int kRows>
void micro_kernel(Block& block, Matrix left, Matrix result, Matrix addend) {
  const int64_t full_depth = block.depth / kLanes * kLanes, tail_depth = block.depth - full_depth;
  Vec products[kRows][kLanes];
  for (int first = 0; first < kLanes; first += kRightRows) {
    Vec sums[kRows][kRightRows] = {};
    if (first < block.count) {
      const char* right[kRightRows];
      for (int c = 0; c < kRightRows; ++c) right[c] = block.rows[first + c];
      // `count` is empty for a whole vector, and is the number of lanes for a partial one.
      const auto add_products = [&](int64_t i, auto... count) __attribute__((always_inline)) {
        Vec x[kRows];
        FASTMC_UNROLL
        for (int r = 0; r < kRows; ++r) x[r] = load(left[r] + i, count...);
        FASTMC_UNROLL
        for (int c = 0; c < kRightRows; ++c) {
          Vec y = Row::get(right[c], i, count...);
          if constexpr (kRows > 1) keep_in_register(y);
          FASTMC_UNROLL
          for (int r = 0; r < kRows; ++r) sums[r][c] += x[r] * y;
        }
      };
      const char* next_row = block.next_rows[block.prefetched++ % kLanes];
      for (int64_t i = 0; i < full_depth; i += kLanes) {
        if constexpr (kRows > 2) __builtin_prefetch(next_row + i * (std::is_same_v<Row, FloatRow> ? 4 : 2), 0, 2);
        add_products(i);
      }
      if (tail_depth) add_products(full_depth, tail_depth);
    }
    FASTMC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FASTMC_UNROLL
      for (int c = 0; c < kRightRows; ++c) products[r][first + c] = sums[r][c];
    }
  }
  for (int r = 0; r < kRows; ++r) {
    const Vec sums = row_sums(products[r]);
    store(result[r], addend.data ? sums + load(addend[r]) : sums);
  }
}

// Multiplies all the left rows by one block, in tiles of nearly equal height.
template <class Row, size_t... index>
FASTMC_INLINE void run_tiles(Block& block, int64_t rows, Matrix left, Matrix result, Matrix addend,
                             std::index_sequence<index...>) {
  static constexpr void (*kKernelByRows[])(Block&, Matrix, Matrix, Matrix) = {nullptr, micro_kernel<Row, index + 1>...};
  const int64_t count = ceil_div(rows, kMaxLeftRows);
  for (int64_t row = 0, done = 0; done < count; ++done) {
    const int64_t height = count == 1 ? rows : ceil_div(rows - row, count - done);
    kKernelByRows[height](block, left.from_row(row), result.from_row(row), addend.data ? addend.from_row(row) : addend);
    row += height;
  }
}

// Calls use(Row) with the way to load the rows of `plane` in place. Returns false, without calling it, if there is
// none.
template <class Use>
bool with_rows_in_place(const Plane& plane, Use use) {
  if (plane.has_float_rows()) return use(FloatRow()), true;
  if (plane.column_bytes != 2) return false;
  plane.dtype == DType::kFloat16 ? use(HalfRow<Float16>()) : use(HalfRow<BFloat16>());
  return true;
}

// With a `copy`, each block of rows is first converted into that.
template <class Row>
void run_blocks(const GemmShape& shape, Matrix left, const Plane& right, const Positions& rows, Matrix result,
                Matrix addend, Matrix copy) {
  const auto row_of = [=](int64_t column) { return right.row(rows[smaller(column, shape.columns - 1)]); };
  Block block;
  block.depth = shape.depth;
  for (int64_t first = 0; first < shape.columns; first += kLanes) {
    block.count = smaller(kLanes, shape.columns - first);
    block.prefetched = 0;
    if (copy.data) read(right, rows.slice(first, kLanes), shape.depth, copy);
    for (int c = 0; c < kLanes; ++c) {
      block.rows[c] = copy.data ? Plane(copy).row(smaller(c, block.count - 1)) : row_of(first + c);
      if (shape.rows > 2) block.next_rows[c] = row_of(first + kLanes + c);
    }
    run_tiles<Row>(block, shape.rows, left, result.from_column(first), addend.data ? addend.from_column(first) : addend,
                   std::make_index_sequence<kMaxLeftRows>());
  }
}

// Adds to kVectors vectors of `sums` the weighted sum of the rows. `count` is as in micro_kernel.
template <class Row, int kVectors, class... Count>
FASTMC_INLINE void add_columns(const float* weights, const Plane& right, const Positions& rows, float* sums,
                               Count... count) {
  Vec even[kVectors] = {}, odd[kVectors] = {};  // two chains, since each multiply-add waits for the one before
  const auto add_row = [&](Vec(&to)[kVectors], int64_t k) __attribute__((always_inline)) {
    const char* row = right.row(rows[k]);
    FASTMC_UNROLL
    for (int v = 0; v < kVectors; ++v) to[v] += weights[k] * Row::get(row, v * kLanes, count...);
  };
  for (int64_t k = 0; k + 1 < rows.count; k += 2) add_row(even, k), add_row(odd, k + 1);
  if (rows.count % 2) add_row(even, rows.count - 1);
  for (int v = 0; v < kVectors; ++v) add_to(sums + v * kLanes, even[v] + odd[v]);
}

}  // namespace

void dot_rows(const GemmShape& shape, Matrix left, const Plane& right, const Positions& rows, Matrix result,
              Matrix addend) {
  if (shape.columns == 0) return;
  // Many left rows would each widen a half-precision row again.
  const auto in_place = [&](auto row) { run_blocks<decltype(row)>(shape, left, right, rows, result, addend, {}); };
  if ((right.has_float_rows() || shape.rows <= kMaxLeftRows) && with_rows_in_place(right, in_place)) return;
  Scratch scratch;
  run_blocks<FloatRow>(shape, left, right, rows, result, addend, new_matrix(kLanes, shape.depth, scratch));
}

void add_weighted_rows(const GemmShape& shape, Matrix weights, const Plane& right, const Positions& rows, Matrix sums) {
  const auto in_place = [&](auto kind) {
    using Row = decltype(kind);
    for (int64_t r = 0, i = 0; r < shape.rows; ++r, i = 0) {
      for (; i + 4 * kLanes <= shape.columns; i += 4 * kLanes)
        add_columns<Row, 4>(weights[r], right.from_column(i), rows, sums[r] + i);
      for (; i + kLanes <= shape.columns; i += kLanes)
        add_columns<Row, 1>(weights[r], right.from_column(i), rows, sums[r] + i);
      if (i < shape.columns)
        add_columns<Row, 1>(weights[r], right.from_column(i), rows, sums[r] + i, shape.columns - i);
    }
  };
  if (shape.rows <= 2 && with_rows_in_place(right, in_place)) return;
  Scratch scratch;
  gemm(shape, weights, view_or_copy(right, rows, shape.columns, scratch), sums, sums);
}

}  // namespace fastmc::FASTMC_ISA
