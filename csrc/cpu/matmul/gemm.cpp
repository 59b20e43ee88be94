// A product is blocked three ways. The depth is cut into blocks of kDepthBlock, the columns into panels a few vectors
// wide, and the rows into tiles whose sums fit in registers. The micro-kernel computes one tile: for each depth index
// it broadcasts one left element per row, and multiplies it by the panel's vectors.
#include "cpu/matmul/gemm.h"

#include <algorithm>
#include <iterator>

#include "cpu/runtime/division.h"
#include "cpu/runtime/threads.h"
#include "cpu/vector/prefetcher.h"

namespace fastmc::FASTMC_ISA {
namespace {

// kTileRows[v] is the height of a tile whose panel is v vectors wide.
#if defined(FASTMC_AVX512) || defined(__aarch64__)
constexpr int kTileRows[] = {0, 8, 8, 8, 6, 5};  // 32 vector registers
#elif defined(FASTMC_AVX2)
constexpr int kTileRows[] = {0, 8, 6, 4};  // 16 registers
#else
constexpr int kTileRows[] = {0, 8, 5, 3};  // 16 registers and no FMA, so each product needs a temporary
#endif
constexpr int kPanelVectors = std::size(kTileRows) - 1;

// Summing this many terms at a time keeps a panel in the L1 cache, and rounding errors small.
constexpr int64_t kDepthBlock = 128;

constexpr int64_t kCacheLine = 64;  // bytes

// A core does about this many vector multiply-adds in the time that one piece (see Prefetcher) takes to arrive.
constexpr int64_t kProductsPerPiece = 128;

// The part of a weight that will be multiplied next. The micro-kernel prefetches `bytes_per_term` of it at each depth
// index, so that it has arrived when it is needed.
struct WeightPrefetch {
  uintptr_t address = 0;
  int64_t bytes_per_term = 0;
};

// The operands for one panel and one block of the depth.
struct Block {
  int64_t depth;
  LeftOperand left;
  Matrix right, result, addend;
  WeightPrefetch* next_weights = nullptr;
  Prefetcher* prefetcher = Prefetcher::active;
};

// Computes kRows rows of the block's result, starting at `first_row`.
template <int kRows, int kVectors>
void micro_kernel(const Block& block, int64_t first_row) {
  if (block.prefetcher) block.prefetcher->fetch(block.depth * (kRows * kVectors) / kProductsPerPiece + 1);
  prefetch_distant_rows<kRows, kVectors>(block.result.from_row(first_row));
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
  // Tiles of more than two rows prefetch inside their loop: the weight's next part, or else the Prefetcher's spans.
  const int64_t prefetch_step = block.next_weights ? block.next_weights->bytes_per_term : kCacheLine * kLanes / 16;
  const int64_t prefetch_bytes = block.depth * prefetch_step;
  uintptr_t prefetch_address = 0;
  if (kRows > 2 && block.next_weights) {
    prefetch_address = std::exchange(block.next_weights->address, block.next_weights->address + prefetch_bytes);
  } else if (kRows > 2 && block.prefetcher) {
    prefetch_address = block.prefetcher->take_span(prefetch_bytes);
  }
  if (prefetch_address) {
    for (int64_t offset = 0; offset != prefetch_bytes; offset += prefetch_step) {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address + offset), 0, 2);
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

// Runs the tiles of one panel. The last two share their rows evenly, because a tile of one or two rows has too few
// independent sums to hide the latency of a multiply-add.
template <int kVectors, size_t... index>
FASTMC_INLINE void run_tiles(const Block& block, int64_t rows, std::index_sequence<index...>) {
  static constexpr void (*kKernelByRows[])(const Block&, int64_t) = {nullptr, micro_kernel<index + 1, kVectors>...};
  constexpr int64_t kMaxRows = kTileRows[kVectors];
  int64_t row = 0;
  for (; rows - row > 2 * kMaxRows; row += kMaxRows) kKernelByRows[kMaxRows](block, row);
  if (const int64_t half = (rows - row) / 2; rows - row > kMaxRows) {
    kKernelByRows[half](block, row);
    row += half;
  }
  kKernelByRows[rows - row](block, row);
}

// Turns the panel's width into a template argument.
template <int kVectors = kPanelVectors>
FASTMC_INLINE void run_tiles(const Block& block, int64_t rows, int64_t vectors) {
  if (vectors == kVectors) return run_tiles<kVectors>(block, rows, std::make_index_sequence<kTileRows[kVectors]>());
  if constexpr (kVectors > 1) run_tiles<kVectors - 1>(block, rows, vectors);
}

// Divides the columns into panels of nearly equal width. Their count is a multiple of `multiple` if there are enough
// vectors.
class Panels {
 public:
  Panels(int64_t columns, int64_t multiple) {
    const int64_t vectors = ceil_div(columns, kLanes);
    count = ceil_div(vectors, kPanelVectors);
    if (multiple > 1) count = smaller(vectors, ceil_div(count, multiple) * multiple);
    min_vectors_ = count > 1 ? vectors / count : vectors;
    larger_panels_ = vectors - min_vectors_ * count;
  }

  int64_t first_column(int64_t index) const { return (index * min_vectors_ + smaller(index, larger_panels_)) * kLanes; }
  int64_t vectors(int64_t index) const { return min_vectors_ + (index < larger_panels_); }

  int64_t count;

 private:
  int64_t min_vectors_, larger_panels_;  // the first `larger_panels_` panels have one vector more than the rest
};

// Allocates a packed operand, and calls fill(columns, panel) to copy the columns of each panel.
template <class Fill>
RightOperand pack_panels(int64_t depth, int64_t columns, Scratch& scratch, Fill fill) {
  RightOperand right(new_matrix(depth, columns, scratch));
  right.packed = true;
  right.panel_multiple = team_size();
  const Panels panels(columns, right.panel_multiple);
  parallel(panels.count, workers_for(8. * depth * columns), [&](int64_t index, Scratch&) {
    const int64_t first = panels.first_column(index), width = panels.vectors(index) * kLanes;
    fill(first_rows(columns).slice(first, width), Matrix{right.matrix.data + first * depth, width});
  });
  return right;
}

// Computes the product for the panels from `begin` up to `end`.
void run_panels(const GemmShape& shape, LeftOperand left, const RightOperand& right, Matrix result, Matrix addend,
                const Panels& panels, int64_t begin, int64_t end, WeightPrefetch* next_weights = nullptr) {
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
                        next_weights};
      run_tiles(block, shape.rows, vectors);
    }
    done += depth;
    left.data += depth * left.depth_stride;
    addend = result;
  } while (done < shape.depth);
}

}  // namespace

void gemm(const GemmShape& shape, LeftOperand left, const RightOperand& right, Matrix result, Matrix addend) {
  if (shape.rows == 0) return;
  if (shape.columns <= kPanelVectors * kLanes && shape.depth <= kDepthBlock && !right.packed) {  // a single block
    return run_tiles({shape.depth, left, right.matrix, result, addend}, shape.rows, ceil_div(shape.columns, kLanes));
  }
  const Panels panels(shape.columns, right.panel_multiple);
  run_panels(shape, left, right, result, addend, panels, 0, panels.count);
}

void gemm_share(const GemmShape& shape, LeftOperand left, const RightOperand& right, Matrix result, Matrix addend,
                Share share, bool backwards) {
  if (shape.rows == 0) return;
  const Panels panels(shape.columns, right.panel_multiple);
  const int64_t begin = share.begin(panels.count), end = share.end(panels.count);
  if (!exceeds_cache(shape.columns * shape.depth / share.count)) {
    return run_panels(shape, left, right, result, addend, panels, begin, end);
  }
  // This thread's panels exceed its cache, so it finishes one at a time while it prefetches the next.
  for (int64_t i = begin; i < end; ++i) {
    const int64_t index = backwards ? begin + end - 1 - i : i;
    const int64_t next = std::clamp(backwards ? index - 1 : index + 1, begin, end - 1);
    const int64_t tiles = ceil_div(shape.rows, kTileRows[panels.vectors(index)]);
    WeightPrefetch next_weights{
        reinterpret_cast<uintptr_t>(right.matrix.data + panels.first_column(next) * shape.depth),
        smaller(kCacheLine, ceil_div(panels.vectors(next) * sizeof(Vec), tiles))};
    run_panels(shape, left, right, result, addend, panels, index, index + 1, &next_weights);
  }
}

void gemm_weight_left(const GemmShape& shape, Matrix left, Matrix weight, Matrix result, Matrix addend) {
  constexpr int64_t kBand = 48;
  Scratch scratch;
  const Matrix transposed_left = new_matrix(shape.depth, shape.rows, scratch);
  const Matrix transposed_sums = new_matrix(kBand, shape.rows, scratch);
  const Matrix sums = new_matrix(shape.rows, kBand, scratch);
  read_transposed(left, first_rows(shape.rows), shape.depth, transposed_left);
  const Panels panels(shape.rows, 1);
  const int64_t tiles = panels.count * ceil_div(kBand, kTileRows[panels.vectors(0)]);
  for (int64_t first = 0; first < shape.columns; first += kBand) {
    const int64_t count = smaller(kBand, shape.columns - first);
    WeightPrefetch next_weights{reinterpret_cast<uintptr_t>(weight[first]) + kBand * weight.stride * sizeof(float),
                                smaller(kCacheLine, ceil_div(kBand * sizeof(float), tiles))};
    run_panels({count, shape.rows, shape.depth}, weight.from_row(first), transposed_left, transposed_sums, {}, panels,
               0, panels.count, &next_weights);
    read_transposed(transposed_sums, first_rows(count), shape.rows, sums);
    for (int64_t row = 0; row < shape.rows; ++row) {
      for (int64_t i = 0; i < count; i += kLanes) {
        const Vec sum = load(sums[row] + i);
        store(result[row] + first + i, addend.data ? sum + load(addend[row] + first + i) : sum);
      }
    }
  }
}

void gemm_streamed(const GemmShape& shape, LeftOperand left, Matrix right, const Positions& columns, Matrix result,
                   Matrix addend) {
  if (shape.rows == 0 || columns.count == 0) return;
  const int64_t depth_step = shape.rows <= 4 ? 16 : 32;
  const int64_t full_columns = columns.count / kLanes * kLanes, tail_columns = columns.count - full_columns;
  // A partial last vector must not be read past the row's end. So the whole vector that ends with the row is multiplied
  // instead, into `tail_sums`, and its last lanes are copied out afterwards.
  Scratch scratch;
  const Matrix tail_sums = tail_columns ? zero_matrix(shape.rows, 2 * kLanes, scratch) : Matrix{};
  const Matrix target = result.from_column(columns.first);
  Matrix partial_sums = addend.data ? addend.from_column(columns.first) : addend;
  for (int64_t done = 0; done < shape.depth; done += depth_step, left.data += depth_step * left.depth_stride) {
    const int64_t depth = smaller(depth_step, shape.depth - done);
    const Matrix rows = right.from_row(done);
    if (full_columns) {
      gemm({shape.rows, full_columns, depth}, left, rows.from_column(columns.first), target, partial_sums);
    }
    if (tail_columns) {
      gemm({shape.rows, kLanes, depth}, left, rows.from_column(shape.columns - kLanes), tail_sums, tail_sums);
    }
    partial_sums = target;
  }
  for (int64_t row = 0; tail_columns && row < shape.rows; ++row) {
    const Vec sums = load(tail_sums[row] + kLanes - tail_columns);
    store(target[row] + full_columns, addend.data ? sums + load(addend[row] + columns.first + full_columns) : sums);
  }
}

void gemm_into(const Plane& to, const Positions& rows, int64_t columns, int64_t depth, LeftOperand left,
               const RightOperand& right, Matrix addend) {
  if (!to) return;
  const GemmShape shape{rows.count, columns, depth};
  if (const Matrix view = view_in_place(to, rows, columns); view.data) return gemm(shape, left, right, view, addend);
  Scratch scratch;
  const Matrix result = new_matrix(rows.count, columns, scratch);
  gemm(shape, left, right, result, addend);
  write(to, rows, columns, result);
}

void gemm_transposed_right(const GemmShape& shape, LeftOperand left, Matrix right, Matrix result, Matrix addend) {
  constexpr int64_t kBand = 32;  // small, so that the transposed copy stays in the L1 cache
  Scratch scratch;
  const Matrix panel = new_matrix(shape.depth, kBand, scratch);
  for (int64_t first = 0; first < shape.columns; first += kBand) {
    const Positions band = first_rows(shape.columns).slice(first, kBand);
    read_transposed(right, band, shape.depth, panel);
    gemm({shape.rows, band.count, shape.depth}, left, panel, result.from_column(first),
         addend.data ? addend.from_column(first) : addend);
  }
}

void gemm_exact_width(const GemmShape& shape, LeftOperand left, Matrix right, Matrix result) {
  const int64_t full_columns = shape.columns / kLanes * kLanes, last_vector = shape.columns - kLanes;
  if (full_columns == 0 || full_columns == shape.columns) return gemm(shape, left, right, result);
  gemm({shape.rows, full_columns, shape.depth}, left, right, result);
  // The last vector is shifted left to end with the row, so it computes some columns a second time.
  for (int64_t row = 0; row < shape.rows; ++row) store(result[row] + full_columns, Vec{});
  gemm({shape.rows, kLanes, shape.depth}, left, right.from_column(last_vector), result.from_column(last_vector));
}

RightOperand pack(const Plane& from, int64_t depth, int64_t columns, Scratch& scratch) {
  return pack_panels(depth, columns, scratch, [&](Positions part, Matrix panel) {
    read(from.from_column(part.first), first_rows(depth), part.count, panel);
  });
}

RightOperand pack_transposed(const Plane& from, int64_t depth, int64_t columns, Scratch& scratch) {
  return pack_panels(depth, columns, scratch,
                     [&](Positions part, Matrix panel) { read_transposed(from, part, depth, panel); });
}

}  // namespace fastmc::FASTMC_ISA
