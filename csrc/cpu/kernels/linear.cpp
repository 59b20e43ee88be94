#include "cpu/kernels/linear.h"

#include "cpu/kernels/dot_rows.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr int64_t kRecentRows = 2048, kFewRows = 4;

// A share of `count` columns, cut between cache lines.
Positions columns_of(Share share, int64_t count) {
  constexpr int64_t kLine = 16;
  const int64_t lines = ceil_div(count, kLine), first = smaller(share.begin(lines) * kLine, count);
  return first_rows(count).slice(first, share.end(lines) * kLine - first);
}

// Whether rows laid across the lanes waste at most a quarter of them, in tiles of two vectors or more.
bool fills_vectors(int64_t rows) { return rows > kLanes && 4 * rows >= 3 * whole_vectors(rows); }

// to[band] = grads^T inputs, for so few rows that it is bound by memory. So each row of it is written in order.
void outer_products(const Plane& to, const Positions& band, int64_t width, int64_t rows, Matrix inputs, Matrix grads) {
  for (int64_t output = band.first; output < band.first + band.count; ++output) {
    Vec factors[kFewRows];
    for (int64_t row = 0; row < rows; ++row) factors[row] = splat(grads[row][output]);
    float* target = reinterpret_cast<float*>(to.row(output));
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec sum = factors[0] * load(inputs[0] + i);
      for (int64_t row = 1; row < rows; ++row) sum += factors[row] * load(inputs[row] + i);
      i + kLanes <= width ? store(target + i, sum) : store(target + i, sum, width - i);
    }
  }
}

Matrix from_column(Matrix matrix, int64_t column) { return matrix.data ? matrix.from_column(column) : matrix; }

// Calls visit(piece) for pieces of `size` that cover `all`.
template <class Visit>
FASTMC_INLINE void for_each_piece(const Positions& all, int64_t size, bool backwards, Visit visit) {
  const int64_t count = ceil_div(all.count, size);
  for (int64_t i = 0; i < count; ++i) visit(all.slice((backwards ? count - 1 - i : i) * size, size));
}

}  // namespace

Linear::Linear(const View& weight, const View& bias, const WeightUse& use, Scratch& scratch)
    : bias{gather(bias, first_rows(1), weight.size[0], scratch).data, 0},
      weight_(weight),
      outputs_(weight.size[0]),
      inputs_(weight.size[1]),
      weight_is_left_(weight_.has_float_rows() && fills_vectors(use.rows / (use.steps ? use.steps : 1))) {
  // A weight that needs converting is converted once.
  const bool converts_often = !weight_.has_float_rows() && use.steps > 1;
  if (converts_often || repays_packing_transposed(inputs_, use)) {
    packed_ = pack_transposed(weight, inputs_, outputs_, scratch);
  }
}

void Linear::apply(int64_t rows, Matrix from, Matrix to, Matrix addend, int64_t turn) const {
  share_out(shares_for_product(rows, outputs_ * inputs_), [=](Share share) {
    if (packed_.packed) return gemm_share({rows, outputs_, inputs_}, from, packed_, to, addend, share, turn % 2);
    const Positions own = columns_of(share, outputs_);
    if (rows > 0 && own.count > 0 && weight_is_left_) {
      const Matrix weight{reinterpret_cast<float*>(weight_.row(own.first)), weight_.row_bytes / 4};
      return gemm_weight_left({rows, own.count, inputs_}, from, weight, to.from_column(own.first),
                              from_column(addend, own.first));
    }
    const bool alternates = rows <= kFewRows && exceeds_cache(own.count * inputs_);
    for_each_piece(own, alternates ? 64 : outputs_, turn % 2, [&](const Positions& piece) {
      dot_rows({rows, piece.count, inputs_}, from, weight_, piece, to.from_column(piece.first),
               from_column(addend, piece.first));
    });
  });
}

LinearBackward::LinearBackward(const View& weight, const View& weight_grad, const View& bias_grad, const WeightUse& use,
                               int64_t parts, Scratch& scratch)
    : outputs_(weight.size[0]),
      inputs_(weight.size[1]),
      parts_(parts),
      weight_grad_(weight_grad),
      bias_grad_(bias_grad),
      is_direct_(weight_grad_ && weight_grad_.has_float_rows() && parts == 1 && use.rows <= kRecentRows),
      summed_inputs_(weight_grad_ && !is_direct_ ? inputs_ : 0),
      sums_(scratch.take<Sums>(parts)) {
  const bool in_place = !repays_packing(use) && Plane(weight).has_float_rows() && inputs_ >= kLanes;
  weight_ = in_place ? Right(borrow_exact(weight, first_rows(outputs_), inputs_, scratch))
                     : pack(weight, outputs_, inputs_, scratch);
  const auto new_sums = [&] { return new_matrix(summed_inputs_ + 1, outputs_, scratch); };
  for (int64_t part = 0; part < parts; ++part) {
    sums_[part] = {new_sums(), use.rows > kRecentRows ? new_sums() : Matrix{}, 0, false};
  }
}

void LinearBackward::to_inputs(int64_t rows, Matrix grads, Matrix to, Matrix addend, int64_t turn) const {
  share_out(shares_for_product(rows, outputs_ * inputs_), [=](Share share) {
    if (weight_.packed) return gemm_share({rows, inputs_, outputs_}, grads, weight_, to, addend, share, turn % 2);
    gemm_streamed({rows, inputs_, outputs_}, grads, weight_.matrix, columns_of(share, inputs_), to, addend);
  });
}

void LinearBackward::clear(Matrix sums) const { write_zeros(sums, first_rows(summed_inputs_ + 1), sums.stride); }

void LinearBackward::start(int64_t part) const { clear(sums_[part].recent); }

// The gradient is made a band of rows at a time, so that it is written in order and while its operands are near.
void LinearBackward::write_directly(int64_t rows, Matrix inputs, Matrix grads, bool adds) const {
  constexpr int64_t kBand = 48;
  share_out(shares_for_product(rows, outputs_ * inputs_), [=](Share share) {
    const Positions own = columns_of(share, outputs_);
    if (rows <= kFewRows && !adds) return outer_products(weight_grad_, own, inputs_, rows, inputs, grads);
    for_each_piece(own, kBand, false, [&](const Positions& band) {
      Scratch scratch;
      const Matrix so_far = adds ? borrow(weight_grad_, band, inputs_, scratch) : Matrix{};
      gemm_into(weight_grad_, band, inputs_, rows, transposed(grads.from_column(band.first)), inputs, so_far);
    });
  });
}

void LinearBackward::accumulate(int64_t part, int64_t rows, Matrix inputs, Matrix grads) const {
  if (rows == 0) return;
  Sums& sums = sums_[part];
  if (sums.recent_rows >= kRecentRows && sums.earlier.data) {
    if (sums.has_earlier) {
      add(sums.earlier, sums.recent, summed_inputs_ + 1, outputs_);
    } else {
      std::swap(sums.earlier, sums.recent);
    }
    clear(sums.recent);
    sums.recent_rows = 0;
    sums.has_earlier = true;
  }
  if (is_direct_) write_directly(rows, inputs, grads, sums.recent_rows > 0);
  sums.recent_rows += rows;
  share_out(shares_for_product(rows, outputs_ * (summed_inputs_ + 1)), [&](Share share) {
    const Positions own = columns_of(share, outputs_);
    if (own.count == 0) return;
    const Matrix own_grads = grads.from_column(own.first), own_sums = sums.recent.from_column(own.first);
    gemm({summed_inputs_, own.count, rows}, transposed(inputs), own_grads, own_sums, own_sums);
    if (bias_grad_) add_column_sums(own_grads, rows, own.count, own_sums[summed_inputs_]);
  });
}

void LinearBackward::write_gradients() const {
  Scratch scratch;
  Matrix* terms = scratch.take<Matrix>(2 * parts_);
  int64_t count = 0;
  for (int64_t part = 0; part < parts_; ++part) {
    terms[count++] = sums_[part].recent;
    if (sums_[part].has_earlier) terms[count++] = sums_[part].earlier;
  }
  if (!is_direct_) {
    write_transposed_sum(weight_grad_, outputs_, inputs_, terms, count);
  } else if (sums_[0].recent_rows == 0) {
    write_zeros(weight_grad_, first_rows(outputs_), inputs_);
  }
  const Matrix bias = terms[0].from_row(summed_inputs_);
  for (int64_t i = 1; i < count; ++i) add(bias, terms[i].from_row(summed_inputs_), 1, outputs_);
  write(bias_grad_, 0, outputs_, bias.data);
}

}  // namespace fastmc::FASTMC_ISA
