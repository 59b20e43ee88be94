// The columns are cut into panels a few vectors wide, and each panel into tiles of as many rows as
// the registers can accumulate.
#include "cpu/kernels/gemm.h"

#include <algorithm>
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

constexpr int64_t kLine = 64;  // bytes

// About the vector products that a core does while four lines arrive.
constexpr int64_t kProductsPerPiece = 128;

// A weight's next part, which is fetched a little at each term of each tile. It has then arrived when it is needed.
struct Coming {
  uintptr_t address = 0;
  int64_t bytes_per_term = 0;
};

struct Block {
  int64_t depth;
  Left left;
  Matrix right, result, addend;
  Coming* coming = nullptr;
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
  const auto add_term = [&]() __attribute__((always_inline)) {
    Vec columns[kVectors];
    FASTMC_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = load(right + v * kLanes);
    FASTMC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(left[r * row_stride]);
      FASTMC_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * columns[v];
    }
    left += depth_stride;
    right += right_stride;
  };
  const int64_t step = block.coming ? block.coming->bytes_per_term : kLine * kLanes / 16, end = block.depth * step;
  uintptr_t coming = 0;
  if (kRows > 2 && block.coming) {
    coming = std::exchange(block.coming->address, block.coming->address + end);
  } else if (kRows > 2 && block.lookahead) {
    coming = block.lookahead->take_steady(end);
  }
  if (coming) {
    for (int64_t done = 0; done != end; done += step) {
      __builtin_prefetch(reinterpret_cast<const void*>(coming + done), 0, 2);
      add_term();
    }
  } else {
    for (int64_t k = block.depth; k > 0; --k) add_term();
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
                int64_t begin, int64_t end, Coming* coming = nullptr) {
  int64_t done = 0;
  do {  // at least once, so that a depth of 0 still writes the result
    const int64_t remaining = shape.depth - done, depth = remaining < kDepthBlock * 5 / 4 ? remaining : kDepthBlock;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t first = panels.first_column(index), vectors = panels.vectors(index);
      const Matrix columns = right.packed ? Matrix{right.matrix.data + first * shape.depth, vectors * kLanes}
                                          : right.matrix.from_column(first);
      const Block block{depth,
                        left,
                        columns.from_row(done),
                        result.from_column(first),
                        addend.data ? addend.from_column(first) : addend,
                        coming};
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
    const int64_t next = std::clamp(backwards ? index - 1 : index + 1, begin, end - 1);
    const int64_t tiles = ceil_div(shape.rows, kTileRows[panels.vectors(index)]);
    Coming coming{reinterpret_cast<uintptr_t>(right.matrix.data + panels.first_column(next) * shape.depth),
                  smaller(kLine, ceil_div(panels.vectors(next) * sizeof(Vec), tiles))};
    run_panels(shape, left, right, result, addend, panels, index, index + 1, &coming);
  }
}

void gemm_weight_left(const Shape& shape, Matrix left, Matrix weight, Matrix result, Matrix addend) {
  constexpr int64_t kBand = 48;
  Scratch scratch;
  const Matrix columns = new_matrix(shape.depth, shape.rows, scratch), band = new_matrix(kBand, shape.rows, scratch);
  const Matrix sums = new_matrix(shape.rows, kBand, scratch);
  read_transposed(left, first_rows(shape.rows), shape.depth, columns);
  const Panels panels(shape.rows, 1);
  const int64_t tiles = panels.count * ceil_div(kBand, kTileRows[panels.vectors(0)]);
  for (int64_t first = 0; first < shape.columns; first += kBand) {
    const int64_t count = smaller(kBand, shape.columns - first);
    Coming coming{reinterpret_cast<uintptr_t>(weight[first]) + kBand * weight.stride * sizeof(float),
                  smaller(kLine, ceil_div(kBand * sizeof(float), tiles))};
    run_panels({count, shape.rows, shape.depth}, weight.from_row(first), columns, band, {}, panels, 0, panels.count,
               &coming);
    read_transposed(band, first_rows(count), shape.rows, sums);
    for (int64_t row = 0; row < shape.rows; ++row) {
      for (int64_t i = 0; i < count; i += kLanes) {
        const Vec sum = load(sums[row] + i);
        store(result[row] + first + i, addend.data ? sum + load(addend[row] + first + i) : sum);
      }
    }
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
