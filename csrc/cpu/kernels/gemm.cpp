// The columns are cut into panels a few vectors wide, and each panel into tiles of as many rows as
// the registers can accumulate.
#include "cpu/kernels/gemm.h"

#include <iterator>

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

struct Block {
  int64_t depth;
  Left left;
  Matrix right, result, addend;
};

template <int kRows, int kVectors>
FASTMC_INLINE void tile(const Block& block, int64_t first_row) {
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
  const Matrix result = block.result, addend = block.addend;
  FASTMC_UNROLL
  for (int r = 0; r < kRows; ++r) {
    FASTMC_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (addend.data) sums[r][v] += load(addend[first_row + r] + v * kLanes);
      store(result[first_row + r] + v * kLanes, sums[r][v]);
    }
  }
}

// `count` tiles of kRows rows each.
template <int kRows, int kVectors>
__attribute__((noinline)) void tiles(const Block& block, int64_t first_row, int64_t count) {
  for (int64_t i = 0; i < count; ++i) tile<kRows, kVectors>(block, first_row + i * kRows);
}

// Tiles of nearly equal height, since a last one of a row or two would wait on its own sums.
template <int kVectors, size_t... index>
void panel(const Block& block, int64_t rows, std::index_sequence<index...>) {
  static constexpr void (*kByHeight[])(const Block&, int64_t, int64_t) = {nullptr, tiles<index + 1, kVectors>...};
  constexpr int64_t kTallest = kTileRows[kVectors];
  if (rows <= kTallest) return kByHeight[rows](block, 0, 1);
  const int64_t count = ceil_div(rows, kTallest), height = rows / count, taller = rows - height * count;
  if (taller) kByHeight[height + 1](block, 0, taller);
  kByHeight[height](block, taller * (height + 1), count - taller);
}

template <int kVectors = kPanelVectors>
FASTMC_INLINE void panel(const Block& block, int64_t rows, int64_t vectors) {
  if (vectors == kVectors) return panel<kVectors>(block, rows, std::make_index_sequence<kTileRows[kVectors]>());
  if constexpr (kVectors > 1) panel<kVectors - 1>(block, rows, vectors);
}

// Panels of nearly equal width.
class Panels {
 public:
  explicit Panels(int64_t columns) {
    const int64_t vectors = ceil_div(columns, kLanes);
    count = ceil_div(vectors, kPanelVectors);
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
  const Panels panels(columns);
  parallel(panels.count, workers_for(8. * depth * columns), [&](int64_t index, Scratch&) {
    const int64_t first = panels.first_column(index), width = panels.vectors(index) * kLanes;
    fill(first_rows(columns).slice(first, width), Matrix{right.matrix.data + first * depth, width});
  });
  return right;
}

}  // namespace

void gemm(Shape shape, Left left, Right right, Matrix result, Matrix addend) {
  if (shape.rows == 0) return;
  const Panels panels(shape.columns);
  int64_t done = 0;
  do {  // at least once, so that a depth of 0 still writes the result
    const int64_t remaining = shape.depth - done, depth = remaining < kDepthBlock * 5 / 4 ? remaining : kDepthBlock;
    for (int64_t index = 0; index < panels.count; ++index) {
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

void gemm_into(Plane to, Positions rows, int64_t columns, int64_t depth, Left left, Right right, Matrix addend) {
  if (!to) return;
  const Shape shape{rows.count, columns, depth};
  if (const Matrix own = in_place(to, rows, columns); own.data) return gemm(shape, left, right, own, addend);
  Scratch scratch;
  const Matrix result = new_matrix(rows.count, columns, scratch);
  gemm(shape, left, right, result, addend);
  write(to, rows, columns, result);
}

void gemm_by_rows(Shape shape, Left left, Matrix right, Matrix result, Matrix addend) {
  constexpr int64_t kBand = 32;  // narrow, so that the transposed copy stays in the first-level cache
  Scratch scratch;
  const Matrix turned = new_matrix(shape.depth, kBand, scratch);
  for (int64_t first = 0; first < shape.columns; first += kBand) {
    const Positions band = first_rows(shape.columns).slice(first, kBand);
    read_transposed(right, band, shape.depth, turned);
    gemm({shape.rows, band.count, shape.depth}, left, turned, result.from_column(first),
         addend.data ? addend.from_column(first) : addend);
  }
}

Left borrow_left(Plane from, Positions rows, int64_t width, Scratch& scratch) {
  const Matrix own = in_place(from, rows, kLanes);  // read by elements, so any width will do
  return own.data ? own : gather(from, rows, width, scratch);
}

Right pack(Plane from, int64_t depth, int64_t columns, Scratch& scratch) {
  return pack_panels(depth, columns, scratch, [&](Positions part, Matrix panel) {
    read(from.from_column(part.first), first_rows(depth), part.count, panel);
  });
}

Right pack_transposed(Plane from, int64_t depth, int64_t columns, Scratch& scratch) {
  return pack_panels(depth, columns, scratch,
                     [&](Positions part, Matrix panel) { read_transposed(from, part, depth, panel); });
}

}  // namespace fastmc::FASTMC_ISA
