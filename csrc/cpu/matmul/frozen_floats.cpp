// Frozen weights in float32, float16 and bfloat16. A half-precision weight is widened as it is loaded, and the left
// operand stays float32. The exception is bfloat16 on a processor with a matrix unit, which rounds that operand too.
#include "cpu/matmul/strips.h"
#include "cpu/matmul/weight.h"
#include "cpu/runtime/matrix_unit.h"
#include "cpu/vector/halves.h"

namespace fastmc::FASTMC_ISA {
namespace {

struct FloatSums {
  using Sum = Vec;
  static FASTMC_INLINE Vec add(Vec sum, Vec left, Vec right) { return sum + left * right; }
};

struct Float32Words : FloatSums {
  static constexpr int kParts = 1;
  static FASTMC_INLINE Vec decode(const float* line, int column, int) { return load(line + column); }
};

struct BFloat16Words : FloatSums {
  static constexpr int kParts = 2;
  static FASTMC_INLINE Vec decode(const float* line, int column, int part) {
    const UInts pairs = UInts(load(line + column));
    return Vec(part ? pairs & 0xFFFF0000u : pairs << 16);
  }
};

// The instruction that widens float16 takes adjacent values. So a line holds the first value of each column's pair, and
// then the second of each.
struct Float16Words : FloatSums {
  static constexpr int kParts = 2;
  static FASTMC_INLINE Vec decode(const float* line, int column, int part) {
    return Float16::to_float(
        load_halves(reinterpret_cast<const char*>(line) + 2 * (part * kStripColumns + column), kLanes));
  }
};

template <class Words>
struct Widened final : Weight {
  Widened(Matrix strips, int64_t columns, int64_t depth) : strips(strips), columns(columns), depth(depth) {}

  void multiply(const Product& product, Share share) const override {
    Scratch scratch;
    // The last word of an odd depth reads one more float, which a copy has set to zero.
    const Matrix left =
        depth % Words::kParts ? gather(product.left, first_rows(product.rows), depth, scratch) : product.left;
    const int64_t words = ceil_div(depth, Words::kParts);
    for_each_piece_of_share(product, share, columns, words, [&](Positions piece, const Product& p) {
      multiply_strips<Words>({p.rows, piece.count, words}, left, strips.from_row(piece.first / kStripColumns), p.result,
                             p.addend);
    });
  }

  Matrix strips;
  int64_t columns, depth;
};

}  // namespace

const Weight* frozen_float_weight(WeightFormat format, const FrozenPart& part, Positions rows, Scratch& scratch) {
  const Matrix strips =
      from_line({part.strips, part.strip_stride}, part.kHeaderLines).from_row(rows.first / kStripColumns);
  if (format == WeightFormat::kFloat32)
    return new_weight<Widened<Float32Words>>(scratch, strips, rows.count, part.columns);
  if (format == WeightFormat::kFloat16)
    return new_weight<Widened<Float16Words>>(scratch, strips, rows.count, part.columns);
  if (matrix_unit() != MatrixUnit::kNone) return rounded_strips(1, strips, rows.count, part.columns, scratch);
  return new_weight<Widened<BFloat16Words>>(scratch, strips, rows.count, part.columns);
}

}  // namespace fastmc::FASTMC_ISA
