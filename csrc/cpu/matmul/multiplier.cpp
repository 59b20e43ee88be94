// A rounded factor holds pairs of bfloat16 values along its depth: as rows on the left, and as strips on the right.
//
// Three terms are one product of three times the depth. With x = high + low, each run of 32 values is stored as
//
//   Left    high  finite  low
//   Right   high  low     finite
//
// where `finite` is `high`, and both it and `low` are 0 if x is not finite. An infinity therefore appears in the first
// term alone, and is never multiplied by a low part, whose sign or whose zero would turn it into NaN.
#include "cpu/matmul/multiplier.h"

#include "cpu/matmul/tiles.h"
#include "cpu/vector/halves.h"

namespace fastmc::FASTMC_ISA {
namespace {

#if defined(FASTMC_AVX512) && defined(FASTMC_ASSEMBLES_MATRIX_UNITS)
#define FASTMC_DOT_PRODUCTS

struct DotProducts {
  using Sum = Vec;
  static constexpr int kParts = 1;
  static FASTMC_INLINE Vec decode(const float* line, int column, int) { return load(line + column); }
  static FASTMC_INLINE Vec add(Vec sum, Vec left, Vec right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
  }
};

struct HardwareRounding {
  static FASTMC_INLINE Vec joined(Vec first, Vec second) {
    Vec pairs;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
    return pairs;
  }
  static FASTMC_INLINE Vec interleaved(Vec even, Vec odd) {
    const Ints lanes = lane_numbers(std::make_index_sequence<kLanes>());
    return Vec(
        _mm512_maskz_permutexvar_epi16(~0u, __m512i(lanes | (lanes + kLanes) << 16), __m512i(joined(even, odd))));
  }
};
#endif

// Each function rounds two vectors to bfloat16, and returns them in one: end to end, or lane by lane.
struct PortableRounding {
  static FASTMC_INLINE Vec joined(Vec first, Vec second) {
    const Halves halves[] = {BFloat16::from_float(first), BFloat16::from_float(second)};
    Vec pairs;
    std::memcpy(&pairs, halves, sizeof pairs);
    return pairs;
  }
  static FASTMC_INLINE Vec interleaved(Vec even, Vec odd) {
    return Vec(zero_extend(BFloat16::from_float(even)) | zero_extend(BFloat16::from_float(odd)) << 16);
  }
};

// Calls use(rounding, terms) with both as types.
template <class Use>
FASTMC_INLINE void with_rounding(int terms, Use use) {
  const auto with_terms = [&](auto rounding) {
    terms == 1 ? use(rounding, std::integral_constant<int, 1>()) : use(rounding, std::integral_constant<int, 3>());
  };
#ifdef FASTMC_DOT_PRODUCTS
  if (matrix_unit() != MatrixUnit::kSoftwareTiles) return with_terms(HardwareRounding());
#endif
  with_terms(PortableRounding());
}

enum class Operand { kLeft, kRight };

// Returns the value that one of the terms takes from x.
template <int kTerms>
FASTMC_INLINE Vec term_of(Vec x, int term, Operand operand) {
  if (kTerms == 1) return x;
  constexpr float kLargest = 0x1.FEp127f;  // in bfloat16. A larger finite value must not round to infinity.
  const Ints is_finite = abs(x) < kInfinity;
  const Vec high = Vec((UInts(min(splat(kLargest), max(splat(-kLargest), x))) + 0x8000) & 0xFFFF0000u);
  if (term == 0) return is_finite ? high : x;
  return is_finite ? ((term == 1) == (operand == Operand::kLeft) ? high : x - high) : Vec{};
}

// Returns where a term of the `pair`th pair lies along the depth.
template <int kTerms>
FASTMC_INLINE int64_t word_of(int64_t pair, int term) {
  return kTerms == 1 ? pair : (pair / kTileSide * kTerms + term) * kTileSide + pair % kTileSide;
}

// Loads what is left of a row, and zeros for the rest.
FASTMC_INLINE Vec load_within(const float* row, int64_t first, int64_t width) {
  return first + kLanes <= width ? load(row + first) : first < width ? load(row + first, width - first) : Vec{};
}

// Pairs the neighbours in each row of `from`. A row of `to` gets `pairs` words for each term.
void pair_along_rows(int terms, Operand operand, Matrix from, int64_t rows, int64_t width, int64_t pairs, Matrix to) {
  with_rounding(terms, [=](auto rounding, auto count) {
    constexpr int kTerms = decltype(count)::value;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t pair = 0; pair < pairs; pair += kLanes) {
        const Vec a = load_within(from[row], 2 * pair, width), b = load_within(from[row], 2 * pair + kLanes, width);
        for (int term = 0; term < kTerms; ++term) {
          store(to[row] + word_of<kTerms>(pair, term),
                rounding.joined(term_of<kTerms>(a, term, operand), term_of<kTerms>(b, term, operand)));
        }
      }
    }
  });
}

// Pairs the neighbours in each column of `from`, and writes `pairs` lines of strips for each term.
void pair_down_columns(int terms, Operand operand, Matrix from, int64_t rows, int64_t width, int64_t pairs, Matrix to) {
  with_rounding(terms, [=](auto rounding, auto count) {
    constexpr int kTerms = decltype(count)::value;
    for (int64_t column = 0; column < width; column += kLanes) {
      float* const strip = to[column / kStripColumns] + column % kStripColumns;
      for (int64_t pair = 0; pair < pairs; ++pair) {
        const Vec a = 2 * pair < rows ? load_within(from[2 * pair], column, width) : Vec{};
        const Vec b = 2 * pair + 1 < rows ? load_within(from[2 * pair + 1], column, width) : Vec{};
        for (int term = 0; term < kTerms; ++term) {
          store(strip + word_of<kTerms>(pair, term) * kStripColumns,
                rounding.interleaved(term_of<kTerms>(a, term, operand), term_of<kTerms>(b, term, operand)));
        }
      }
    }
  });
}

Matrix as_matrix(LeftOperand operand, int64_t stride) { return {const_cast<float*>(operand.data), stride}; }

}  // namespace

Multiplier::Multiplier(int terms) : terms_(terms), depth_unit_(terms == 0 ? 1 : uses_tiles() ? 2 * kTileSide : 2) {}

LeftOperand Multiplier::left(LeftOperand from, int64_t rows, int64_t depth, Scratch& scratch) const {
  if (!rounds()) return from;
  const int64_t count = words(depth), pairs = count / terms_;
  const Matrix to = new_matrix(rows + kTileSide, count, scratch);
  if (from.depth_stride == 1) {
    pair_along_rows(terms_, Operand::kLeft, as_matrix(from, from.row_stride), rows, depth, pairs, to);
    return to;
  }
  Scratch strip_scratch;
  const Matrix columns = as_matrix(from, from.depth_stride), strip = new_strips(1, count, strip_scratch);
  for (int64_t row = 0; row < rows; row += kStripColumns) {
    const int64_t height = smaller(kStripColumns, rows - row);
    pair_down_columns(terms_, Operand::kLeft, columns.from_column(row), depth, height, pairs, strip);
    read_transposed(Matrix{strip.data, kStripColumns}, first_rows(count), height, to.from_row(row));
  }
  return to;
}

LeftOperand Multiplier::left(const Plane& from, const Positions& rows, int64_t depth, Scratch& scratch) const {
  const bool has_pairs = from.dtype == DType::kBFloat16 && from.column_bytes == 2 && depth % 2 == 0;
  const bool is_aligned = (reinterpret_cast<uintptr_t>(from.data) | from.row_bytes) % 4 == 0;
  if (depth_unit_ == 2 && has_pairs && is_aligned && !rows.index) {
    return Matrix{reinterpret_cast<float*>(from.row(rows.first)), from.row_bytes / 4};
  }
  return left(view_or_copy_exact(from, rows, depth, scratch), rows.count, depth, scratch);
}

void Multiplier::fill_right(Matrix from, int64_t depth, int64_t columns, Matrix to) const {
  pair_down_columns(terms_, Operand::kRight, from, depth, columns, words(depth) / terms_, to);
}

void Multiplier::fill_right_transposed(const Plane& from, const Positions& columns, int64_t depth, Matrix to) const {
  const int64_t count = words(depth);
  for (int64_t first = 0; first < columns.count; first += kStripColumns) {
    Scratch scratch;
    const Positions strip = columns.slice(first, kStripColumns);
    const Matrix paired = new_matrix(kStripColumns, count, scratch);
    pair_along_rows(terms_, Operand::kRight, view_or_copy_exact(from, strip, depth, scratch), strip.count, depth,
                    count / terms_, paired);
    read_transposed(paired, first_rows(strip.count), count, {to[first / kStripColumns], kStripColumns});
  }
}

Matrix Multiplier::right(Matrix from, int64_t depth, int64_t columns, Scratch& scratch) const {
  if (!rounds()) return from;
  const Matrix to = new_strips(columns, words(depth), scratch);
  fill_right(from, depth, columns, to);
  return to;
}

Matrix Multiplier::right_transposed(const Plane& from, const Positions& columns, int64_t depth,
                                    Scratch& scratch) const {
  const Matrix to =
      rounds() ? new_strips(columns.count, words(depth), scratch) : new_matrix(depth, columns.count, scratch);
  rounds() ? fill_right_transposed(from, columns, depth, to) : read_transposed(from, columns, depth, to);
  return to;
}

LeftOperand Multiplier::left_from(LeftOperand factor, int64_t first) const {
  factor.data += rounds() ? words(first) : first * factor.depth_stride;
  return factor;
}

Matrix Multiplier::right_from(Matrix factor, int64_t first) const {
  return rounds() ? from_line(factor, words(first)) : factor.from_row(first);
}

void Multiplier::multiply(const GemmShape& shape, LeftOperand left, Matrix right, Matrix result, Matrix addend) const {
  if (!rounds()) return FASTMC_ISA::gemm(shape, left, right, result, addend);
  const GemmShape in_words{shape.rows, shape.columns, words(shape.depth)};
  const Matrix rows = as_matrix(left, left.row_stride);
#ifdef FASTMC_DOT_PRODUCTS
  if (depth_unit_ == 2) return count_product(), multiply_strips<DotProducts>(in_words, rows, right, result, addend);
#endif
  multiply_tiles(TileWords::kBFloat16, in_words, rows, right, result, addend);
}

void Multiplier::gemm(const GemmShape& shape, LeftOperand from_left, Matrix from_right, Matrix result,
                      Matrix addend) const {
  if (!rounds()) return FASTMC_ISA::gemm(shape, from_left, from_right, result, addend);
  Scratch scratch;
  multiply(shape, left(from_left, shape.rows, shape.depth, scratch),
           right(from_right, shape.depth, shape.columns, scratch), result, addend);
}

void Multiplier::gemm_exact_width(const GemmShape& shape, LeftOperand left, Matrix right, Matrix result) const {
  rounds() ? gemm(shape, left, right, result) : FASTMC_ISA::gemm_exact_width(shape, left, right, result);
}

void Multiplier::gemm_transposed_right(const GemmShape& shape, LeftOperand from_left, Matrix from_right, Matrix result,
                                       Matrix addend) const {
  if (!rounds()) return FASTMC_ISA::gemm_transposed_right(shape, from_left, from_right, result, addend);
  Scratch scratch;
  multiply(shape, left(from_left, shape.rows, shape.depth, scratch),
           right_transposed(from_right, first_rows(shape.columns), shape.depth, scratch), result, addend);
}

void Multiplier::multiply_into(const Plane& to, const Positions& rows, int64_t columns, int64_t depth,
                               LeftOperand from_left, Matrix right, Matrix addend) const {
  if (!rounds()) return gemm_into(to, rows, columns, depth, from_left, right, addend);
  if (!to) return;
  Scratch scratch;
  const Matrix view = view_in_place(to, rows, columns),
               result = view.data ? view : new_matrix(rows.count, columns, scratch);
  multiply({rows.count, columns, depth}, left(from_left, rows.count, depth, scratch), right, result, addend);
  if (!view.data) write(to, rows, columns, result);
}

}  // namespace fastmc::FASTMC_ISA
