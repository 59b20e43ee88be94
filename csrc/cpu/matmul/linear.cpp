#include "cpu/matmul/linear.h"

#include <stdexcept>

#include "cpu/matmul/strips.h"
#include "cpu/runtime/matrix_unit.h"

namespace fastmc::FASTMC_ISA {
namespace {

constexpr int64_t kRecentRows = 2048;  // see LinearBackward::Sums

// Some rows of a frozen weight that start inside a strip. `whole` computes that strip from its start.
struct Shifted final : Weight {
  Shifted(const Weight* whole, int64_t shift, int64_t columns) : whole(whole), shift(shift), columns(columns) {}

  void multiply(const Product& p, Share share) const override {
    if (share.index > 0) return;  // The shares of `whole` would not end on the result's cache lines.
    Scratch scratch;
    const Matrix sums = new_matrix(p.rows, shift + columns + kLanes, scratch);
    whole->multiply({p.rows, p.left, sums, {}, false}, {});
    if (p.addend.data) add(sums.from_column(shift), p.addend, p.rows, columns);
    read(sums.from_column(shift), first_rows(p.rows), columns, p.result);
  }

  const Weight* whole;
  int64_t shift, columns;
};

const Weight* frozen_weight(const View& view, Scratch& scratch) {
  const FrozenWeight& weight = *static_cast<const FrozenWeight*>(view.data);
  for (const FrozenPart& part : weight.parts) {
    const int64_t first = view.size[2] - part.first_row, shift = first % kStripColumns;
    if (first < 0 || first + view.size[0] > part.rows) continue;
    if (view.size[3] != part.first_column || view.size[1] != part.columns) continue;
    const Positions rows{nullptr, first - shift, view.size[0] + shift};
    const Weight* whole = weight.format == WeightFormat::kInt8
                              ? frozen_int8_weight(part, rows, scratch)
                              : frozen_float_weight(weight.format, part, rows, scratch);
    return shift ? new_weight<Shifted>(scratch, whole, shift, view.size[0]) : whole;
  }
  throw std::invalid_argument("fastmc: this weight was frozen for another kind of layer");
}

int terms_of(const View& weight, const WeightUse& use) {
  return use.terms && repays_rounding(weight.size[0], weight.size[1], use.rows) ? use.terms : 0;
}

// Chooses a weight's format.
const Weight* prepare(const View& weight, Side side, const WeightUse& use, Scratch& scratch) {
  if (weight.dtype == DType::kFrozen && side == Side::kForward) return frozen_weight(weight, scratch);
  if (const int terms = terms_of(weight, use)) return rounded_weight(weight, side, terms, scratch);
  return float32_weight(weight, side, use, scratch);
}

void multiply(const Weight& weight, int64_t elements, const Product& product) {
  for_each_share(shares_for_product(product.rows, elements), [&](Share share) { weight.multiply(product, share); });
}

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

}  // namespace

Linear::Linear(const View& weight, const View& bias, const WeightUse& use, Scratch& scratch)
    : bias{gather(bias, first_rows(1), weight.size[0], scratch).data, 0},
      weight_(prepare(weight, Side::kForward, use, scratch)),
      elements_(weight.size[0] * weight.size[1]) {}

void Linear::apply(int64_t rows, Matrix x, Matrix y, Matrix addend, int64_t step) const {
  multiply(*weight_, elements_, {rows, x, y, addend, step % 2 == 1});
}

LinearBackward::LinearBackward(const View& weight, const View& weight_grad, const View& bias_grad, const WeightUse& use,
                               int64_t parts, Scratch& scratch)
    : weight_(prepare(weight, Side::kBackward, use, scratch)),
      multiplier_(terms_of(weight, use)),
      out_features_(weight.size[0]),
      in_features_(weight.size[1]),
      parts_(parts),
      weight_grad_(weight_grad),
      bias_grad_(bias_grad),
      writes_directly_(weight_grad_ && weight_grad_.has_float_rows() && parts == 1 && use.rows <= kRecentRows),
      summed_features_(weight_grad_ && !writes_directly_ ? in_features_ : 0),
      sums_(scratch.allocate<Sums>(parts)) {
  const auto new_sums = [&] { return new_matrix(summed_features_ + 1, out_features_, scratch); };
  for (int64_t part = 0; part < parts; ++part) {
    sums_[part] = {new_sums(), use.rows > kRecentRows ? new_sums() : Matrix{}, 0, false};
  }
}

void LinearBackward::input_gradient(int64_t rows, Matrix grad_y, Matrix grad_x, Matrix addend, int64_t step) const {
  multiply(*weight_, out_features_ * in_features_, {rows, grad_y, grad_x, addend, step % 2 == 1});
}

void LinearBackward::clear(Matrix sums) const { write_zeros(sums, first_rows(summed_features_ + 1), sums.stride); }

void LinearBackward::start_part(int64_t part) const { clear(sums_[part].recent); }

// Computes dW a band of rows at a time, so that it is written in memory order while its operands are in the cache.
void LinearBackward::write_directly(int64_t rows, Matrix x, Matrix grad_y, bool accumulates) const {
  constexpr int64_t kBand = 48;
  for_each_share(shares_for_product(rows, out_features_ * in_features_), [=](Share share) {
    const Positions columns = share_of_columns(share, out_features_);
    if (rows <= kFewRows && !accumulates) return outer_products(weight_grad_, columns, in_features_, rows, x, grad_y);
    Scratch share_scratch;
    const Matrix right = multiplier_.right(x, rows, in_features_, share_scratch);
    for_each_piece(columns, kBand, false, [&](const Positions& band) {
      Scratch scratch;
      const Matrix partial_sums = accumulates ? view_or_copy(weight_grad_, band, in_features_, scratch) : Matrix{};
      multiplier_.multiply_into(weight_grad_, band, in_features_, rows, transposed(grad_y.from_column(band.first)),
                                right, partial_sums);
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
    if (summed_features_) {
      multiplier_.gemm({summed_features_, columns.count, rows}, transposed(x), share_grad_y, share_sums, share_sums);
    }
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
