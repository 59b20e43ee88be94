// The columns are cut into panels a few vectors wide, and each panel into tiles of as many rows as
// the registers can accumulate.
#include "cpu/kernels/gemm.h"

#include <iterator>

#include "cpu/division.h"
#include "cpu/kernels/lookahead.h"
#include "cpu/threads.h"

namespace fastmc::FASTMC_ISA {
namespace {

#if defined(FASTMC_AVX512) || defined(__aarch64__)
constexpr int kTileRows[] = {0, 8, 8, 8, 6, 5};  // by the panel's vectors, for 32 registers
#elif defined(FASTMC_AVX2)
constexpr int kTileRows[] = {0, 8, 6, 4};
#else
constexpr int kTileRows[] = {0, 8, 5, 3};  // a product needs a register of its own
#endif
constexpr int kPanelVectors = std::size(kTileRows) - 1;

// Summing this many terms at a time keeps a panel in the first-level cache, and rounding errors small.
constexpr int64_t kDepthBlock = 128;

// About the vector products that a core does while four lines arrive.
constexpr int64_t kProductsPerPiece = 128;

struct Block {
  int64_t depth;
  Left left;
  Matrix right, result, addend;
  Lookahead* lookahead = Lookahead::active;
};

template <int kRows, int kVectors>
void tile(const Block& block, int64_t first_row) {
  if (block.lookahead) block.lookahead->fetch(block.depth * (kRows * kVectors) / kProductsPerPiece + 1);
  Vec sums[kRows][kVectors] = {};
  const int64_t row_stride = block.left.row_stride, depth_stride = block.left.depth_stride;
  const int64_t right_stride = block.right.stride;
  const float* left = block.left.data + first_row * row_stride;
  const float* right = block.right.data;
  for (int64_t k = block.depth; k > 0; --k, left += depth_stride, right += right_stride) {
    Vec columns[kVectors];
    FASTMC_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = load(right + v * kLanes);
    FASTMC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(left[r * row_stride]);
      FASTMC_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * columns[v];
    }
  }
  if (block.addend.data) {
    const float* addend = block.addend[first_row];
    FASTMC_UNROLL
    for (int r = 0; r < kRows; ++r, addend += block.addend.stride) {
      FASTMC_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] += load(addend + v * kLanes);
    }
  }
  float* result = block.result[first_row];
  FASTMC_UNROLL
  for (int r = 0; r < kRows; ++r, result += block.result.stride) {
    FASTMC_UNROLL
    for (int v = 0; v < kVectors; ++v) store(result + v * kLanes, sums[r][v]);
  }
}

// The last two tiles share their rows evenly, since a tile of a row or two would wait on its own sums.
template <int kVectors, size_t... index>
FASTMC_INLINE void panel(const Block& block, int64_t rows, std::index_sequence<index...>) {
  static constexpr void (*kByHeight[])(const Block&, int64_t) = {nullptr, tile<index + 1, kVectors>...};
  constexpr int64_t kTallest = kTileRows[kVectors];
  int64_t row = 0;
  for (; rows - row > 2 * kTallest; row += kTallest) kByHeight[kTallest](block, row);
  if (const int64_t half = (rows - row) / 2; rows - row > kTallest) {
    kByHeight[half](block, row);
    row += half;
  }
  kByHeight[rows - row](block, row);
}

template <int kVectors = kPanelVectors>
FASTMC_INLINE void panel(const Block& block, int64_t rows, int64_t vectors) {
  if (vectors == kVectors) return panel<kVectors>(block, rows, std::make_index_sequence<kTileRows[kVectors]>());
  if constexpr (kVectors > 1) panel<kVectors - 1>(block, rows, vectors);
}

// Panels of nearly equal width. Their count is a multiple of `multiple` if there are enough vectors.
class Panels {
 public:
  Panels(int64_t columns, int64_t multiple) {
    const int64_t vectors = ceil_div(columns, kLanes);
    count = ceil_div(vectors, kPanelVectors);
    if (multiple > 1) count = smaller(vectors, ceil_div(count, multiple) * multiple);
    narrow_ = count > 1 ? vectors / count : vectors;
    wider_ = vectors - narrow_ * count;
  }

  int64_t first_column(int64_t index) const { return (index * narrow_ + smaller(index, wider_)) * kLanes; }
  int64_t vectors(int64_t index) const { return narrow_ + (index < wider_); }

  int64_t count;

 private:
  int64_t narrow_, wider_;
};

// fill(columns, panel) copies those columns of the operand.
template <class Fill>
Right pack_panels(int64_t depth, int64_t columns, Scratch& scratch, Fill fill) {
  Right right(new_matrix(depth, columns, scratch));
  right.packed = true;
  right.panel_multiple = team_size();
  const Panels panels(columns, right.panel_multiple);
  parallel(panels.count, workers_for(8. * depth * columns), [&](int64_t index, Scratch&) {
    const int64_t first = panels.first_column(index), width = panels.vectors(index) * kLanes;
    fill(first_rows(columns).slice(first, width), Matrix{right.matrix.data + first * depth, width});
  });
  return right;
}

// The product for panels `begin` to `end`.
void run_panels(const Shape& shape, Left left, const Right& right, Matrix result, Matrix addend, const Panels& panels,
                int64_t begin, int64_t end) {
  int64_t done = 0;
  do {  // at least once, so that a depth of 0 still writes the result
    const int64_t remaining = shape.depth - done, depth = remaining < kDepthBlock * 5 / 4 ? remaining : kDepthBlock;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t first = panels.first_column(index), vectors = panels.vectors(index);
      const Matrix columns = right.packed ? Matrix{right.matrix.data + first * shape.depth, vectors * kLanes}
                                          : right.matrix.from_column(first);
      const Block block{depth, left, columns.from_row(done), result.from_column(first),
                        addend.data ? addend.from_column(first) : addend};
      panel(block, shape.rows, vectors);
    }
    done += depth;
    left.data += depth * left.depth_stride;
    addend = result;
  } while (done < shape.depth);
}

}  // namespace

void gemm(const Shape& shape, Left left, const Right& right, Matrix result, Matrix addend) {
  if (shape.rows == 0) return;
  if (shape.columns <= kPanelVectors * kLanes && shape.depth <= kDepthBlock && !right.packed) {  // a single block
    return panel({shape.depth, left, right.matrix, result, addend}, shape.rows, ceil_div(shape.columns, kLanes));
  }
  const Panels panels(shape.columns, right.panel_multiple);
  run_panels(shape, left, right, result, addend, panels, 0, panels.count);
}

void gemm_share(const Shape& shape, Left left, const Right& right, Matrix result, Matrix addend, Share share,
                bool backwards) {
  if (shape.rows == 0) return;
  const Panels panels(shape.columns, right.panel_multiple);
  const int64_t begin = share.begin(panels.count), end = share.end(panels.count);
  if (!exceeds_cache(shape.columns * shape.depth / share.count)) {
    return run_panels(shape, left, right, result, addend, panels, begin, end);
  }
  for (int64_t i = begin; i < end; ++i) {
    const int64_t index = backwards ? begin + end - 1 - i : i;
    run_panels(shape, left, right, result, addend, panels, index, index + 1);
  }
}

void gemm_streamed(const Shape& shape, Left left, Matrix right, const Positions& columns, Matrix result,
                   Matrix addend) {
  if (shape.rows == 0 || columns.count == 0) return;
  const int64_t band = shape.rows <= 4 ? 16 : 32;
  const int64_t whole = columns.count / kLanes * kLanes, rest = columns.count - whole;
  // A last, partial vector is taken as the whole one that ends with the row, into a result of its own.
  Scratch scratch;
  const Matrix last = rest ? zero_matrix(shape.rows, 2 * kLanes, scratch) : Matrix{};
  const Matrix own = result.from_column(columns.first);
  Matrix so_far = addend.data ? addend.from_column(columns.first) : addend;
  for (int64_t done = 0; done < shape.depth; done += band, left.data += band * left.depth_stride) {
    const int64_t depth = smaller(band, shape.depth - done);
    const Matrix rows = right.from_row(done);
    if (whole) gemm({shape.rows, whole, depth}, left, rows.from_column(columns.first), own, so_far);
    if (rest) gemm({shape.rows, kLanes, depth}, left, rows.from_column(shape.columns - kLanes), last, last);
    so_far = own;
  }
  for (int64_t row = 0; rest && row < shape.rows; ++row) {
    const Vec sums = load(last[row] + kLanes - rest);
    store(own[row] + whole, addend.data ? sums + load(addend[row] + columns.first + whole) : sums);
  }
}

void gemm_into(const Plane& to, const Positions& rows, int64_t columns, int64_t depth, Left left, const Right& right,
               Matrix addend) {
  if (!to) return;
  const Shape shape{rows.count, columns, depth};
  if (const Matrix own = in_place(to, rows, columns); own.data) return gemm(shape, left, right, own, addend);
  Scratch scratch;
  const Matrix result = new_matrix(rows.count, columns, scratch);
  gemm(shape, left, right, result, addend);
  write(to, rows, columns, result);
}

void gemm_by_rows(const Shape& shape, Left left, Matrix right, Matrix result, Matrix addend) {
  constexpr int64_t kBand = 32;  // narrow, so that the transposed copy stays in the first-level cache
  Scratch scratch;
  const Matrix panel = new_matrix(shape.depth, kBand, scratch);
  for (int64_t first = 0; first < shape.columns; first += kBand) {
    const Positions band = first_rows(shape.columns).slice(first, kBand);
    read_transposed(right, band, shape.depth, panel);
    gemm({shape.rows, band.count, shape.depth}, left, panel, result.from_column(first),
         addend.data ? addend.from_column(first) : addend);
  }
}

void gemm_exact(const Shape& shape, Left left, Matrix right, Matrix result) {
  const int64_t whole = shape.columns / kLanes * kLanes, last = shape.columns - kLanes;
  if (whole == 0 || whole == shape.columns) return gemm(shape, left, right, result);
  gemm({shape.rows, whole, shape.depth}, left, right, result);
  // The last vector ends with the row, and repeats some columns.
  for (int64_t row = 0; row < shape.rows; ++row) store(result[row] + whole, Vec{});
  gemm({shape.rows, kLanes, shape.depth}, left, right.from_column(last), result.from_column(last));
}

Right pack(const Plane& from, int64_t depth, int64_t columns, Scratch& scratch) {
  return pack_panels(depth, columns, scratch, [&](Positions part, Matrix panel) {
    read(from.from_column(part.first), first_rows(depth), part.count, panel);
  });
}

Right pack_transposed(const Plane& from, int64_t depth, int64_t columns, Scratch& scratch) {
  return pack_panels(depth, columns, scratch,
                     [&](Positions part, Matrix panel) { read_transposed(from, part, depth, panel); });
}

}  // namespace fastmc::FASTMC_ISA
