// The float32 format. A weight that a call uses often is packed for that call, and any other is read in place.
#include "cpu/matmul/dot_rows.h"
#include "cpu/matmul/weight.h"

namespace fastmc::FASTMC_ISA {
namespace {

Matrix from_column(Matrix matrix, int64_t column) { return matrix.data ? matrix.from_column(column) : matrix; }

// Whether `rows` rows, laid across the lanes, need at least two vectors and fill at least three quarters of them.
bool fills_vectors(int64_t rows) { return rows > kLanes && 4 * rows >= 3 * round_to_vectors(rows); }

struct Sizes {
  int64_t columns, depth;
};

struct Packed final : Weight {
  Packed(Sizes size, RightOperand panels) : size(size), panels(panels) {}

  void multiply(const Product& p, Share share) const override {
    gemm_share({p.rows, size.columns, size.depth}, p.left, panels, p.result, p.addend, share, p.is_backwards);
  }

  Sizes size;
  RightOperand panels;
};

// In place, for y = x W^T with enough rows of x to fill vectors.
struct InPlaceOnTheLeft final : Weight {
  InPlaceOnTheLeft(Sizes size, Plane weight) : size(size), weight(weight) {}

  void multiply(const Product& p, Share share) const override {
    const Positions columns = share_of_columns(share, size.columns);
    if (p.rows == 0 || columns.count == 0) return;
    const Matrix rows{reinterpret_cast<float*>(weight.row(columns.first)), weight.row_bytes / 4};
    gemm_weight_left({p.rows, columns.count, size.depth}, p.left, rows, p.result.from_column(columns.first),
                     from_column(p.addend, columns.first));
  }

  Sizes size;
  Plane weight;
};

// In place, for y = x W^T with few rows of x.
struct InPlaceByRows final : Weight {
  InPlaceByRows(Sizes size, Plane weight) : size(size), weight(weight) {}

  void multiply(const Product& p, Share share) const override {
    const Positions columns = share_of_columns(share, size.columns);
    // A weight that exceeds the cache is taken in pieces, so that their order can be reversed.
    const bool alternates = p.rows <= kFewRows && exceeds_cache(columns.count * size.depth);
    for_each_piece(columns, alternates ? 64 : size.columns, p.is_backwards, [&](const Positions& piece) {
      dot_rows({p.rows, piece.count, size.depth}, p.left, weight, piece, p.result.from_column(piece.first),
               from_column(p.addend, piece.first));
    });
  }

  Sizes size;
  Plane weight;
};

// In place, for dx = dy W.
struct Streamed final : Weight {
  Streamed(Sizes size, Matrix weight) : size(size), weight(weight) {}

  void multiply(const Product& p, Share share) const override {
    gemm_streamed({p.rows, size.columns, size.depth}, p.left, weight, share_of_columns(share, size.columns), p.result,
                  p.addend);
  }

  Sizes size;
  Matrix weight;
};

}  // namespace

const Weight* float32_weight(const View& view, Side side, const WeightUse& use, Scratch& scratch) {
  const Plane weight(view);
  const int64_t out_features = view.size[0], in_features = view.size[1];
  if (side == Side::kBackward) {
    const Sizes size{in_features, out_features};
    if (!repays_packing(use) && weight.has_float_rows() && in_features >= kLanes) {
      return new_weight<Streamed>(scratch, size,
                                  view_or_copy_exact(weight, first_rows(out_features), in_features, scratch));
    }
    return new_weight<Packed>(scratch, size, pack(weight, out_features, in_features, scratch));
  }
  const Sizes size{out_features, in_features};
  // Packing also converts a weight to contiguous float32, which should happen once and not in every product.
  if ((!weight.has_float_rows() && use.products > 1) || repays_packing_transposed(in_features, use)) {
    return new_weight<Packed>(scratch, size, pack_transposed(weight, in_features, out_features, scratch));
  }
  if (weight.has_float_rows() && fills_vectors(use.rows / (use.products ? use.products : 1))) {
    return new_weight<InPlaceOnTheLeft>(scratch, size, weight);
  }
  return new_weight<InPlaceByRows>(scratch, size, weight);
}

}  // namespace fastmc::FASTMC_ISA
