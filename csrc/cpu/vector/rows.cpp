#include "cpu/vector/rows.h"

#include <new>
#include <stdexcept>

#include "cpu/runtime/threads.h"
#include "cpu/vector/halves.h"
#include "cpu/vector/prefetcher.h"

namespace fastmc::FASTMC_ISA {
namespace {

// A format converts `count` <= kLanes adjacent elements of one dtype to and from a Vec. kSize is an element's bytes.
struct FloatFormat {
  static constexpr int64_t kSize = 4;
  static FASTMC_INLINE Vec get(const char* from, int64_t count) {
    const float* values = reinterpret_cast<const float*>(from);
    return count == kLanes ? load(values) : load(values, count);
  }
  static FASTMC_INLINE void put(char* to, Vec x, int64_t count) {
    float* values = reinterpret_cast<float*>(to);
    count == kLanes ? store(values, x) : store(values, x, count);
  }
};

template <class Half>
struct HalfFormat {
  static constexpr int64_t kSize = 2;
  static FASTMC_INLINE Vec get(const char* from, int64_t count) { return Half::to_float(load_halves(from, count)); }
  static FASTMC_INLINE void put(char* to, Vec x, int64_t count) { store_halves(to, Half::from_float(x), count); }
};

struct BoolFormat {
  static constexpr int64_t kSize = 1;
  static FASTMC_INLINE Vec get(const char* from, int64_t count) {
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    Bytes flags{};
    std::memcpy(&flags, from, count);
    return __builtin_convertvector(Ints(zero_extend(__builtin_convertvector(flags, Halves))), Vec);
  }
  static void put(char*, Vec, int64_t) {}  // no output is bool
};

// A reader loads `count` elements of a row, starting at `column`. There is one for contiguous rows and one for strided.
template <class Format>
struct ContiguousReader {
  FASTMC_INLINE Vec get(const char* row, int64_t column, int64_t count) const {
    return Format::get(row + column * Format::kSize, count);
  }
};

template <class Format>
struct StridedReader {
  int64_t column_stride;

  __attribute__((noinline)) Vec get(const char* row, int64_t column, int64_t count) const {
    alignas(Vec) char packed[kLanes * Format::kSize] = {};
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(packed + i * Format::kSize, row + (column + i) * column_stride, Format::kSize);
    }
    return Format::get(packed, kLanes);
  }
};

// Calls use(format) with the format of `dtype`, so that the dispatch stays outside the loop in `use`.
template <class Use>
FASTMC_INLINE void with_format(DType dtype, Use use) {
  switch (dtype) {
    case DType::kFloat16:
      return use(HalfFormat<Float16>());
    case DType::kBFloat16:
      return use(HalfFormat<BFloat16>());
    case DType::kBool:
      return use(BoolFormat());
    case DType::kFrozen:
      throw std::invalid_argument("fastmc: a frozen weight can only be the weight of a forward product");
    default:
      return use(FloatFormat());
  }
}

template <class Use>
FASTMC_INLINE void with_reader(const Plane& plane, Use use) {
  with_format(plane.dtype, [&](auto format) {
    using Format = decltype(format);
    plane.column_bytes == Format::kSize ? use(ContiguousReader<Format>())
                                        : use(StridedReader<Format>{plane.column_bytes});
  });
}

void zero_row(float* row, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) store(row + i, Vec{});
}

}  // namespace

Matrix new_matrix(int64_t rows, int64_t width, Scratch& scratch) {
  int64_t stride = round_to_vectors(width), size;
  if (stride % 128 == 0) stride += 16;  // avoids cache-set conflicts when going down a column
  if (__builtin_mul_overflow(rows, stride, &size)) throw std::bad_alloc();
  return {scratch.allocate<float>(size), stride};
}

Matrix zero_matrix(int64_t rows, int64_t width, Scratch& scratch) {
  const Matrix matrix = new_matrix(rows, width, scratch);
  std::memset(matrix.data, 0, rows * matrix.stride * sizeof(float));
  return matrix;
}

void read_converting(const Plane& from, int64_t row, int64_t width, float* to) {
  if (!from) return zero_row(to, width);
  with_reader(from, [=, source = from.row(row)](auto reader) {
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) store(to + i, reader.get(source, i, kLanes));
    if (i < width) store(to + i, reader.get(source, i, width - i));
  });
}

// Outputs are dense along their last dimension.
void write_converting(const Plane& to, int64_t row, int64_t width, const float* from) {
  if (!to) return;
  with_format(to.dtype, [=, target = to.row(row)](auto format) {
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) format.put(target + i * format.kSize, load(from + i), kLanes);
    if (i < width) format.put(target + i * format.kSize, load(from + i), width - i);
  });
}

void read(const Plane& from, const Positions& rows, int64_t width, Matrix to) {
  for (int64_t i = 0; i < rows.count; ++i) read(from, rows[i], width, to[i]);
}

void write(const Plane& to, const Positions& rows, int64_t width, Matrix from) {
  for (int64_t i = 0; to && i < rows.count; ++i) write(to, rows[i], width, from[i]);
}

void write_zeros(const Plane& to, const Positions& rows, int64_t width) {
  if (!to || rows.count == 0) return;
  const int64_t bytes = width * item_size(to.dtype);
  if (!rows.index && to.row_bytes == bytes) {
    std::memset(to.row(rows.first), 0, rows.count * bytes);
  } else {
    for (int64_t i = 0; i < rows.count; ++i) std::memset(to.row(rows[i]), 0, bytes);
  }
}

void write_kept(const Plane& to, const SampleLayout& layout, int64_t width, Matrix from) {
  write(to, layout.kept(), width, from);
  write_zeros(to, layout.padded(), width);
}

Matrix gather(const Plane& from, const Positions& rows, int64_t width, Scratch& scratch) {
  const Matrix copy = new_matrix(rows.count, width, scratch);
  read(from, rows, width, copy);
  return copy;
}

Matrix view_in_place(const Plane& plane, const Positions& rows, int64_t width) {
  if (!plane.has_float_rows() || rows.index || width % kLanes != 0) return {};
  return {reinterpret_cast<float*>(plane.row(rows.first)), plane.row_bytes / 4};
}

Matrix view_or_copy(const Plane& from, const Positions& rows, int64_t width, Scratch& scratch) {
  const Matrix view = view_in_place(from, rows, width);
  return view.data ? view : gather(from, rows, width, scratch);
}

Matrix view_or_copy_exact(const Plane& from, const Positions& rows, int64_t width, Scratch& scratch) {
  const Matrix view = view_in_place(from, rows, width < kLanes ? width : kLanes);
  return view.data ? view : gather(from, rows, width, scratch);
}

// This transposes one block of kLanes by kLanes at a time, in registers.
void read_transposed(const Plane& from, const Positions& rows, int64_t width, Matrix to) {
  if (!from) {
    for (int64_t column = 0; column < width; ++column) zero_row(to[column], rows.count);
    return;
  }
  Prefetcher* prefetcher = Prefetcher::active;
  with_reader(from, [=](auto reader) {
    for (int64_t first = 0; first < rows.count; first += kLanes) {
      // Rows past the end repeat the last one, and are zeroed as the square is stored.
      const char* sources[kLanes];
      for (int i = 0; i < kLanes; ++i) sources[i] = from.row(rows[smaller(first + i, rows.count - 1)]);
      const UInts valid_lanes = UInts(first_lanes(rows.count - first));
      const auto transpose_square = [&](int64_t column, int64_t count) __attribute__((always_inline)) {
        if (prefetcher) prefetcher->fetch(kLanes / 8);
        Vec square[kLanes];
        FASTMC_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = reader.get(sources[i], column, count);
        transpose(square);
        FASTMC_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < count) store(to[column + i] + first, Vec(UInts(square[i]) & valid_lanes));
        }
      };
      int64_t column = 0;
      for (; column + kLanes <= width; column += kLanes) transpose_square(column, kLanes);
      if (column < width) transpose_square(column, width - column);
    }
  });
}

void write_transposed_sum(const Plane& to, int64_t rows, int64_t width, const Matrix* parts, int64_t part_count) {
  if (!to) return;
  constexpr int64_t kBand = 32;
  const int workers = workers_for(8. * rows * width * part_count);
  parallel(ceil_div(rows, kBand), workers, [&](int64_t band, Scratch& scratch) {
    const Positions targets = first_rows(rows).slice(band * kBand, kBand);
    const Matrix sum = parts[0].from_column(targets.first), band_rows = new_matrix(kBand, width, scratch);
    for (int64_t i = 1; i < part_count; ++i) add(sum, parts[i].from_column(targets.first), width, targets.count);
    read_transposed(sum, first_rows(width), targets.count, band_rows);
    write(to, targets, width, band_rows);
  });
}

void add(Matrix to, Matrix from, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < width; i += kLanes) add_to(to[row] + i, load(from[row] + i));
  }
}

void add_column_sums(Matrix from, int64_t rows, int64_t width, float* sums) {
  for (int64_t i = 0; i < width; i += kLanes) {
    add_to(sums + i, cascade_sum(rows, 1, [=](int64_t row) { return load(from[row] + i); }));
  }
}

void multiply(Matrix matrix, float factor, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < width; i += kLanes) store(matrix[row] + i, load(matrix[row] + i) * factor);
  }
}

}  // namespace fastmc::FASTMC_ISA
