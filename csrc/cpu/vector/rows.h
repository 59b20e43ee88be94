// Moves rows between tensors, of any dtype and strides, and the float32 matrices that the kernels compute on. The
// arithmetic elsewhere therefore needs no variant for each dtype or layout.
#pragma once

#include "common/view.h"
#include "cpu/runtime/padding.h"
#include "cpu/runtime/scratch.h"
#include "cpu/vector/simd.h"

namespace fastmc::FASTMC_ISA {

// A row-major float32 matrix, usually in scratch memory. Its rows may be read and written in whole vectors, past their
// logical width. A stride of 0 repeats one row, and a null `data` means that there is no matrix.
struct Matrix {
  float* data = nullptr;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from_row(int64_t row) const { return {data + row * stride, stride}; }
  Matrix from_column(int64_t column) const { return {data + column, stride}; }
};

// A 2-D slice of a tensor: its last two dimensions, with any dtype and strides. The Plane of an absent tensor reads as
// zeros and ignores writes, so optional inputs and unwanted gradients need no special case.
struct Plane {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t row_bytes = 0, column_bytes = 0;

  Plane() = default;
  Plane(Matrix matrix) : data(reinterpret_cast<char*>(matrix.data)), row_bytes(4 * matrix.stride), column_bytes(4) {}

  // `first` and `second` index the leading dimensions, such as the sample and the head. A 1-D tensor is a single row.
  Plane(const View& view, int64_t first = 0, int64_t second = 0) : dtype(view.dtype) {
    if (!view.data) return;
    const int64_t item = item_size(dtype);
    const int64_t offset = (view.rank > 2 ? first * view.stride[0] : 0) + (view.rank > 3 ? second * view.stride[1] : 0);
    data = static_cast<char*>(view.data) + offset * item;
    row_bytes = view.rank > 1 ? view.stride[view.rank - 2] * item : 0;
    column_bytes = view.stride[view.rank - 1] * item;
  }

  explicit operator bool() const { return data; }
  char* row(int64_t index) const { return data + index * row_bytes; }
  bool has_float_rows() const { return dtype == DType::kFloat32 && column_bytes == 4; }

  Plane from_column(int64_t column) const {
    Plane rest = *this;
    if (data) rest.data += column * column_bytes;
    return rest;
  }
};

// These allocate a Matrix whose rows are padded to whole vectors. new_matrix leaves it uninitialised.
Matrix new_matrix(int64_t rows, int64_t width, Scratch& scratch);
Matrix zero_matrix(int64_t rows, int64_t width, Scratch& scratch);

// These are the slow paths of `read` and `write`, for any row that is not contiguous float32.
void read_converting(const Plane& from, int64_t row, int64_t width, float* to);
void write_converting(const Plane& to, int64_t row, int64_t width, const float* from);

// Reads one row as float32, and pads `to` with zeros up to a whole vector.
FASTMC_INLINE void read(const Plane& from, int64_t row, int64_t width, float* to) {
  if (!from.has_float_rows()) return read_converting(from, row, width, to);
  const float* source = reinterpret_cast<const float*>(from.row(row));
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) store(to + i, load(source + i));
  if (i < width) store(to + i, load(source + i, width - i));
}

FASTMC_INLINE void write(const Plane& to, int64_t row, int64_t width, const float* from) {
  if (!to.has_float_rows()) return write_converting(to, row, width, from);
  float* target = reinterpret_cast<float*>(to.row(row));
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) store(target + i, load(from + i));
  if (i < width) store(target + i, load(from + i), width - i);
}

FASTMC_INLINE float read_one(const Plane& from, int64_t row, int64_t column) {
  if (from.has_float_rows()) return reinterpret_cast<const float*>(from.row(row))[column];
  float value[kLanes];
  read_converting(from.from_column(column), row, 1, value);
  return value[0];
}

FASTMC_INLINE void write_one(const Plane& to, int64_t row, int64_t column, float value) {
  if (to.has_float_rows()) {
    reinterpret_cast<float*>(to.row(row))[column] = value;
  } else {
    const float padded[kLanes] = {value};
    write_converting(to.from_column(column), row, 1, padded);
  }
}

// In these, row i of the Matrix corresponds to row rows[i] of the Plane.
void read(const Plane& from, const Positions& rows, int64_t width, Matrix to);
void write(const Plane& to, const Positions& rows, int64_t width, Matrix from);
void write_zeros(const Plane& to, const Positions& rows, int64_t width);

// Writes the rows of `from` to a sample's kept positions, and zeros to its padding.
void write_kept(const Plane& to, const SampleLayout& layout, int64_t width, Matrix from);

// Copies the rows into a new Matrix.
Matrix gather(const Plane& from, const Positions& rows, int64_t width, Scratch& scratch);

// Returns the tensor's own memory if the rows are consecutive, float32 and a whole number of vectors wide. Otherwise it
// returns an empty Matrix.
Matrix view_in_place(const Plane& plane, const Positions& rows, int64_t width);

// Returns the rows for reading: in place if view_in_place allows it, and otherwise as a copy.
Matrix view_or_copy(const Plane& from, const Positions& rows, int64_t width, Scratch& scratch);

// Like view_or_copy, but it also leaves rows in place that end in a partial vector. The caller must not read past the
// exact width. Rows shorter than one vector are always copied, so they may be read as one whole vector.
Matrix view_or_copy_exact(const Plane& from, const Positions& rows, int64_t width, Scratch& scratch);

// to[column][i] = from[rows[i]][column], with zeros up to a whole vector.
void read_transposed(const Plane& from, const Positions& rows, int64_t width, Matrix to);

// to[row][column] = the sum over `parts` of part[column][row], for a tensor of `rows` by `width`. The parts are added
// in order, into the first one.
void write_transposed_sum(const Plane& to, int64_t rows, int64_t width, const Matrix* parts, int64_t part_count);

// to += from
void add(Matrix to, Matrix from, int64_t rows, int64_t width);

// sums[column] += the sum of from[row][column] over the rows
void add_column_sums(Matrix from, int64_t rows, int64_t width, float* sums);

// matrix *= factor
void multiply(Matrix matrix, float factor, int64_t rows, int64_t width);

}  // namespace fastmc::FASTMC_ISA
