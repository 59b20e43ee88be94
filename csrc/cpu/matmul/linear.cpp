#include "cpu/matmul/linear.h"

#include "cpu/matmul/dot_rows.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr int64_t kRecentRows = 2048;  // see LinearBackward::Sums
constexpr int64_t kFewRows = 4;        // a product of at most this many rows is bound by memory

// Returns one thread's share of `count` columns. Shares end on cache lines, so no two threads write the same line.
Positions share_of_columns(Share share, int64_t count) {
  constexpr int64_t kLineFloats = 16;
  const int64_t lines = ceil_div(count, kLineFloats), first = smaller(share.begin(lines) * kLineFloats, count);
  return first_rows(count).slice(first, share.end(lines) * kLineFloats - first);
}

// Whether `rows` rows, laid across the lanes, need at least two vectors and fill at least three quarters of them.
bool fills_vectors(int64_t rows) { return rows > kLanes && 4 * rows >= 3 * round_to_vectors(rows); }

// Writes the rows `band` of dW = dy^T x, for at most kFewRows rows of x. That is bound by memory, so each row of dW is
// written once, from start to end.
void outer_products(const Plane& to, const Positions& band, int64_t width, int64_t rows, Matrix x, Matrix grad_y) {
  for (int64_t output = band.first; output < band.first + band.count; ++output) {
    Vec factors[kFewRows];
    for (int64_t row = 0; row < rows; ++row) factors[row] = splat(grad_y[row][output]);
    float* target = reinterpret_cast<float*>(to.row(output));
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec sum = factors[0] * load(x[0] + i);
      for (int64_t row = 1; row < rows; ++row) sum += factors[row] * load(x[row] + i);
      i + kLanes <= width ? store(target + i, sum) : store(target + i, sum, width - i);
    }
  }
}

Matrix from_column(Matrix matrix, int64_t column) { return matrix.data ? matrix.from_column(column) : matrix; }

// Cuts `all` into pieces of `size` positions and calls visit(piece) for each, last to first if `backwards`.
template <class Visit>
FASTMC_INLINE void for_each_piece(const Positions& all, int64_t size, bool backwards, Visit visit) {
  const int64_t count = ceil_div(all.count, size);
  for (int64_t i = 0; i < count; ++i) visit(all.slice((backwards ? count - 1 - i : i) * size, size));
}

}  // namespace

Linear::Linear(const View& weight, const View& bias, const WeightUse& use, Scratch& scratch)
    : bias{gather(bias, first_rows(1), weight.size[0], scratch).data, 0},
      weight_(weight),
      out_features_(weight.size[0]),
      in_features_(weight.size[1]),
      weight_is_left_(weight_.has_float_rows() && fills_vectors(use.rows / (use.products ? use.products : 1))) {
  // Packing also converts a weight to contiguous float32, which should happen once and not in every product.
  const bool converts_often = !weight_.has_float_rows() && use.products > 1;
  if (converts_often || repays_packing_transposed(in_features_, use)) {
    packed_ = pack_transposed(weight, in_features_, out_features_, scratch);
  }
}

void Linear::apply(int64_t rows, Matrix x, Matrix y, Matrix addend, int64_t step) const {
  for_each_share(shares_for_product(rows, out_features_ * in_features_), [=](Share share) {
    if (packed_.packed) return gemm_share({rows, out_features_, in_features_}, x, packed_, y, addend, share, step % 2);
    const Positions columns = share_of_columns(share, out_features_);
    if (rows > 0 && columns.count > 0 && weight_is_left_) {
      const Matrix weight{reinterpret_cast<float*>(weight_.row(columns.first)), weight_.row_bytes / 4};
      return gemm_weight_left({rows, columns.count, in_features_}, x, weight, y.from_column(columns.first),
                              from_column(addend, columns.first));
    }
    // A weight that exceeds the cache is taken in pieces, so that odd steps can reverse their order.
    const bool alternates = rows <= kFewRows && exceeds_cache(columns.count * in_features_);
    for_each_piece(columns, alternates ? 64 : out_features_, step % 2, [&](const Positions& piece) {
      dot_rows({rows, piece.count, in_features_}, x, weight_, piece, y.from_column(piece.first),
               from_column(addend, piece.first));
    });
  });
}

LinearBackward::LinearBackward(const View& weight, const View& weight_grad, const View& bias_grad, const WeightUse& use,
                               int64_t parts, Scratch& scratch)
    : out_features_(weight.size[0]),
      in_features_(weight.size[1]),
      parts_(parts),
      weight_grad_(weight_grad),
      bias_grad_(bias_grad),
      writes_directly_(weight_grad_ && weight_grad_.has_float_rows() && parts == 1 && use.rows <= kRecentRows),
      summed_features_(weight_grad_ && !writes_directly_ ? in_features_ : 0),
      sums_(scratch.allocate<Sums>(parts)) {
  const bool reads_in_place = !repays_packing(use) && Plane(weight).has_float_rows() && in_features_ >= kLanes;
  weight_ = reads_in_place ? RightOperand(view_or_copy_exact(weight, first_rows(out_features_), in_features_, scratch))
                           : pack(weight, out_features_, in_features_, scratch);
  const auto new_sums = [&] { return new_matrix(summed_features_ + 1, out_features_, scratch); };
  for (int64_t part = 0; part < parts; ++part) {
    sums_[part] = {new_sums(), use.rows > kRecentRows ? new_sums() : Matrix{}, 0, false};
  }
}

void LinearBackward::input_gradient(int64_t rows, Matrix grad_y, Matrix grad_x, Matrix addend, int64_t step) const {
  for_each_share(shares_for_product(rows, out_features_ * in_features_), [=](Share share) {
    if (weight_.packed) {
      return gemm_share({rows, in_features_, out_features_}, grad_y, weight_, grad_x, addend, share, step % 2);
    }
    gemm_streamed({rows, in_features_, out_features_}, grad_y, weight_.matrix, share_of_columns(share, in_features_),
                  grad_x, addend);
  });
}

void LinearBackward::clear(Matrix sums) const { write_zeros(sums, first_rows(summed_features_ + 1), sums.stride); }

void LinearBackward::start_part(int64_t part) const { clear(sums_[part].recent); }

// Computes dW a band of rows at a time, so that it is written in memory order while its operands are in the cache.
void LinearBackward::write_directly(int64_t rows, Matrix x, Matrix grad_y, bool accumulates) const {
  constexpr int64_t kBand = 48;
  for_each_share(shares_for_product(rows, out_features_ * in_features_), [=](Share share) {
    const Positions columns = share_of_columns(share, out_features_);
    if (rows <= kFewRows && !accumulates) return outer_products(weight_grad_, columns, in_features_, rows, x, grad_y);
    for_each_piece(columns, kBand, false, [&](const Positions& band) {
      Scratch scratch;
      const Matrix partial_sums = accumulates ? view_or_copy(weight_grad_, band, in_features_, scratch) : Matrix{};
      gemm_into(weight_grad_, band, in_features_, rows, transposed(grad_y.from_column(band.first)), x, partial_sums);
    });
  });
}

void LinearBackward::accumulate(int64_t part, int64_t rows, Matrix x, Matrix grad_y) const {
  if (rows == 0) return;
  Sums& sums = sums_[part];
  if (sums.recent_rows >= kRecentRows && sums.earlier.data) {
    if (sums.has_earlier) {
      add(sums.earlier, sums.recent, summed_features_ + 1, out_features_);
    } else {
      std::swap(sums.earlier, sums.recent);
    }
    clear(sums.recent);
    sums.recent_rows = 0;
    sums.has_earlier = true;
  }
  if (writes_directly_) write_directly(rows, x, grad_y, sums.recent_rows > 0);
  sums.recent_rows += rows;
  for_each_share(shares_for_product(rows, out_features_ * (summed_features_ + 1)), [&](Share share) {
    const Positions columns = share_of_columns(share, out_features_);
    if (columns.count == 0) return;
    const Matrix share_grad_y = grad_y.from_column(columns.first), share_sums = sums.recent.from_column(columns.first);
    gemm({summed_features_, columns.count, rows}, transposed(x), share_grad_y, share_sums, share_sums);
    if (bias_grad_) add_column_sums(share_grad_y, rows, columns.count, share_sums[summed_features_]);
  });
}

void LinearBackward::write_gradients() const {
  Scratch scratch;
  Matrix* partial_sums = scratch.allocate<Matrix>(2 * parts_);
  int64_t count = 0;
  for (int64_t part = 0; part < parts_; ++part) {
    partial_sums[count++] = sums_[part].recent;
    if (sums_[part].has_earlier) partial_sums[count++] = sums_[part].earlier;
  }
  if (!writes_directly_) {
    write_transposed_sum(weight_grad_, out_features_, in_features_, partial_sums, count);
  } else if (sums_[0].recent_rows == 0) {
    write_zeros(weight_grad_, first_rows(out_features_), in_features_);
  }
  const Matrix bias = partial_sums[0].from_row(summed_features_);
  for (int64_t i = 1; i < count; ++i) add(bias, partial_sums[i].from_row(summed_features_), 1, out_features_);
  write(bias_grad_, 0, out_features_, bias.data);
}

}  // namespace fastmc::FASTMC_ISA
