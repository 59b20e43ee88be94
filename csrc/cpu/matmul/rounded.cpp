// A weight that is rounded to bfloat16 for one call, as one term or as three, and multiplied on the matrix unit.
#include "cpu/matmul/multiplier.h"
#include "cpu/matmul/strips.h"
#include "cpu/matmul/weight.h"
#include "cpu/runtime/threads.h"

namespace fastmc::FASTMC_ISA {
namespace {

struct Rounded final : Weight {
  Rounded(Multiplier multiplier, Matrix strips, int64_t columns, int64_t depth)
      : multiplier(multiplier), strips(strips), columns(columns), depth(depth) {}

  void multiply(const Product& product, Share share) const override {
    Scratch scratch;
    const LeftOperand left = multiplier.left(product.left, product.rows, depth, scratch);
    for_each_piece_of_share(product, share, columns, multiplier.words(depth), [&](Positions piece, const Product& p) {
      multiplier.multiply({p.rows, piece.count, depth}, left, strips.from_row(piece.first / kStripColumns), p.result,
                          p.addend);
    });
  }

  Multiplier multiplier;
  Matrix strips;
  int64_t columns, depth;
};

}  // namespace

const Weight* rounded_strips(int terms, Matrix strips, int64_t columns, int64_t depth, Scratch& scratch) {
  return new_weight<Rounded>(scratch, Multiplier(terms), strips, columns, depth);
}

const Weight* rounded_weight(const View& view, Side side, int terms, Scratch& scratch) {
  constexpr int64_t kBandRows = 32;  // of the weight, for one task
  const Multiplier multiplier(terms);
  const int64_t out_features = view.size[0], in_features = view.size[1];
  const auto [columns, depth] =
      side == Side::kForward ? std::pair(out_features, in_features) : std::pair(in_features, out_features);
  const Matrix strips = new_strips(columns, multiplier.words(depth), scratch);
  const auto pack_band = [&, strips](int64_t index, Scratch& band_scratch) {
    const Positions band = first_rows(out_features).slice(index * kBandRows, kBandRows);
    if (side == Side::kForward) {
      return multiplier.fill_right_transposed(view, band, in_features, strips.from_row(band.first / kStripColumns));
    }
    multiplier.fill_right(view_or_copy_exact(view, band, in_features, band_scratch), band.count, in_features,
                          multiplier.right_from(strips, band.first));
  };
  parallel(ceil_div(out_features, kBandRows), workers_for(8. * out_features * in_features), pack_band);
  return rounded_strips(terms, strips, columns, depth, scratch);
}

}  // namespace fastmc::FASTMC_ISA
