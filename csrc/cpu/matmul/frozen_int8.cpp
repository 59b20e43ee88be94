// Frozen weights in int8. A weight is stored as W[i][j] = row_scale[i] * q[i][j] * column_scale[j]. Each row x of the
// left operand is multiplied by the column scales, and then rounded to 256 levels that span its own range:
//
//   x[j] * column_scale[j] ~ step * (level[j] - zero)
//   y[i] = row_scale[i] * step * (the sum of level[j] * q[i][j]  -  zero * the sum of q[i][j])
//
// If a few large values would leave the typical ones with too few levels, as in a power spectrum, the row gets a second
// term: its rounding error, rounded in the same way. That depends on the row alone, and the integer sums are exact. So
// a row's result is the same beside any other rows, and on any of the instructions below.
#include <algorithm>

#include "cpu/matmul/tiles.h"
#include "cpu/matmul/weight.h"

namespace fastmc::FASTMC_ISA {
namespace {

// A row gets a second term if its step is more than this fraction of the geometric mean of its nonzero values. Normally
// distributed values have about 0.05.
constexpr float kCoarsestStep = 0.125f;

constexpr float kRounder = 0x1.8p23f;  // Adding this rounds to an integer, which then lies in the low bits.

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

#ifdef FASTMC_AVX512
struct VnniWords {
  using Sum = Ints;
  static constexpr int kParts = 1;
  static FASTMC_INLINE Vec decode(const float* line, int column, int) { return load(line + column); }
  static FASTMC_INLINE Ints add(Ints sum, Vec left, Vec right) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
  }
};
#endif

// Without VNNI, the bytes are widened to 16 bits: first the even two of each word, and then the odd two.
struct WidenedWords {
  using Sum = Ints;
  static constexpr int kParts = 2;
  static FASTMC_INLINE Vec decode(const float* line, int column, int part) {
    const UShorts bytes = UShorts(load(line + column));
    return Vec(Shorts(part ? bytes : bytes << 8) >> 8);
  }
  static FASTMC_INLINE Ints add(Ints sum, Vec left, Vec right) {
#if defined(FASTMC_AVX512)
    return sum + Ints(_mm512_madd_epi16(__m512i(left), __m512i(right)));
#elif defined(FASTMC_AVX2)
    return sum + Ints(_mm256_madd_epi16(__m256i(left), __m256i(right)));
#elif defined(__x86_64__) && FASTMC_LANES == 4
    return sum + Ints(_mm_madd_epi16(__m128i(left), __m128i(right)));
#else
    const UShorts products = UShorts(left) * UShorts(right);  // 255 * 127 fits in 16 bits
    return sum + (Ints(UInts(products) << 16) >> 16) + (Ints(products) >> 16);
#endif
  }
};

// Stores the low byte of each lane.
FASTMC_INLINE void store_bytes(char* to, Ints x) {
#if defined(FASTMC_AVX512)
  _mm512_mask_cvtepi32_storeu_epi8(to, 0xFFFF, __m512i(x));
#elif defined(FASTMC_AVX2)
  const __m256i low = __m256i(x & 0xFF);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(shorts, shorts));
#else
  for (int i = 0; i < kLanes; ++i) to[i] = char(x[i]);
#endif
}

// One row of levels, which is the first or the second term of a row of the left operand.
struct Term {
  int32_t row, zero;
  float step;
};

// The terms of some rows of the left operand.
class Levels {
 public:
  Levels(Matrix left, int64_t rows, int64_t depth, const float* column_scales, Scratch& scratch)
      : terms(scratch.allocate<Term>(2 * rows)),
        bytes(new_matrix(2 * rows + kTileSide, ceil_div(depth, 4 * kTileSide) * kTileSide, scratch)),
        depth_(depth) {
    float* const scaled = scratch.allocate<float>(round_to_vectors(depth));
    for (int64_t row = 0; row < rows; ++row) add_row(int32_t(row), left[row], column_scales, scaled);
  }

  // Returns the levels in the form that WidenedWords takes.
  Matrix widened(Scratch& scratch) const {
    const int64_t words = ceil_div(depth_, 4);
    const Matrix wide = new_matrix(count, 2 * words, scratch);
    for (int64_t term = 0; term < count; ++term) {
      for (int64_t k = 0; k < words; ++k) {
        uint32_t word;
        std::memcpy(&word, bytes[term] + k, sizeof word);
        const uint32_t halves[] = {word & 0x00FF00FFu, word >> 8 & 0x00FF00FFu};
        std::memcpy(wide[term] + 2 * k, halves, sizeof halves);
      }
    }
    return wide;
  }

  Term* const terms;
  const Matrix bytes;  // Past the depth they may hold anything, since the weight has zeros there.
  int64_t count = 0;

 private:
  void add_row(int32_t row, const float* x, const float* column_scales, float* scaled) {
    Vec lowest{}, highest{}, poison{};
    Ints exponents{}, nonzeros{};
    for (int64_t i = 0; i < depth_; i += kLanes) {
      const Vec value = (i + kLanes <= depth_ ? load(x + i) : load(x + i, depth_ - i)) * load(column_scales + i);
      store(scaled + i, value);
      lowest = min(value, lowest), highest = max(value, highest);
      poison += value * 0;  // NaN if any value is not finite
      exponents += Ints(abs(value)) >> 23, nonzeros -= value != 0;
    }
    const float low = -reduce_max(-lowest), step = std::max(reduce_max(highest) / 255 - low / 255, 1e-35f);
    const float inverse = 1 / step, zero = (kRounder - low * inverse) - kRounder;
    // The mean of the exponents gives the geometric mean, to within a few per cent once it is raised by half a unit.
    const float mean_exponent = reduce_sum(__builtin_convertvector(exponents, Vec)) /
                                std::max(reduce_sum(__builtin_convertvector(nonzeros, Vec)), 1.f);
    const float typical = Vec(Ints{} + int32_t((mean_exponent + 0.5f) * 0x1p23f))[0];
    const bool is_finite = reduce_sum(poison) == 0;
    add_term({row, is_finite ? int32_t(zero) : 0, is_finite ? step : kInfinity * 0}, scaled, inverse);
    if (!is_finite || mean_exponent == 0 || step <= kCoarsestStep * typical) return;
    for (int64_t i = 0; i < depth_; i += kLanes) {
      const Vec exact = load(scaled + i) * inverse + zero;
      store(scaled + i, exact - (biased_level(load(scaled + i), inverse, zero) - kRounder));
    }
    add_term({row, 128, step / 254}, scaled, 254);
  }

  static FASTMC_INLINE Vec biased_level(Vec x, float inverse, float zero) {
    return min(splat(kRounder + 255), max(splat(kRounder), x * inverse + (zero + kRounder)));
  }

  void add_term(Term term, const float* values, float inverse) {
    char* const to = reinterpret_cast<char*>(bytes[count]);
    const float zero = float(term.zero);
    for (int64_t i = 0; i < depth_; i += kLanes)
      store_bytes(to + i, Ints(biased_level(load(values + i), inverse, zero)));
    terms[count++] = term;
  }

  const int64_t depth_;
};

struct Int8 final : Weight {
  static constexpr int64_t kBlockRows = 48, kBlockColumns = 128;  // so that a block's sums stay in the L1 cache

  Int8(const FrozenPart& part, Positions rows)
      : strips(Matrix{part.strips, part.strip_stride}.from_row(rows.first / kStripColumns)),
        column_scales(part.column_scales),
        columns(rows.count),
        depth(part.columns) {}

  void multiply(const Product& product, Share share) const override {
    const Positions own = share_of_columns(share, columns);
    const bool backwards = product.is_backwards && exceeds_cache(own.count * depth / 4);
    for (int64_t first = 0; own.count && first < product.rows; first += kBlockRows) {
      Scratch scratch;
      const Levels levels(product.left.from_row(first), smaller(kBlockRows, product.rows - first), depth, column_scales,
                          scratch);
      const auto [integer_product, left, words] = choose_instructions(levels, scratch);
      const Matrix sums = new_matrix(levels.count, kBlockColumns, scratch);
      for_each_piece(
          own, kBlockColumns, backwards, [&, run = integer_product, left = left, words = words](Positions piece) {
            const Matrix piece_strips = strips.from_row(piece.first / kStripColumns);
            run({levels.count, piece.count, words}, left, from_line(piece_strips, FrozenPart::kHeaderLines), sums, {});
            const Product p = product.from_column(piece.first);
            write_scaled(levels, sums, piece_strips, piece.count, p.result.from_row(first),
                         p.addend.data ? p.addend.from_row(first) : p.addend);
          });
    }
  }

  struct Instructions {
    void (*run)(const GemmShape&, Matrix, Matrix, Matrix, Matrix);
    Matrix left;
    int64_t words;
  };

  Instructions choose_instructions(const Levels& levels, Scratch& scratch) const {
    const int64_t words = ceil_div(depth, 4);
    if (uses_tiles() && (levels.count >= kTileSide / 2 || matrix_unit() == MatrixUnit::kSoftwareTiles)) {
      const auto run = [](const GemmShape& shape, Matrix left, Matrix right, Matrix result, Matrix) {
        multiply_tiles(TileWords::kInt8, shape, left, right, result, {});
      };
      return {run, levels.bytes, ceil_div(words, kTileSide) * kTileSide};
    }
#ifdef FASTMC_AVX512
    if (processor_has_vnni()) return {multiply_strips<VnniWords>, levels.bytes, words};
#endif
    return {multiply_strips<WidenedWords>, levels.widened(scratch), words};
  }

  static void write_scaled(const Levels& levels, Matrix sums, Matrix headers, int64_t count, Matrix result,
                           Matrix addend) {
    for (int64_t index = 0; index < levels.count; ++index) {
      const Term term = levels.terms[index];
      const bool is_second = index > 0 && levels.terms[index - 1].row == term.row;
      float* const to = result[term.row];
      const float *const from = is_second ? to : addend.data ? addend[term.row] : nullptr, *const row = sums[index];
      for (int64_t i = 0; i < count; i += kLanes) {
        const float* header = headers[i / kStripColumns] + i % kStripColumns;
        const Ints sum = Ints(load(row + i)) - term.zero * Ints(load(header + kStripColumns));
        store(to + i, __builtin_convertvector(sum, Vec) * load(header) * term.step + (from ? load(from + i) : Vec{}));
      }
    }
  }

  Matrix strips;
  const float* column_scales;
  int64_t columns, depth;
};

}  // namespace

const Weight* frozen_int8_weight(const FrozenPart& part, Positions rows, Scratch& scratch) {
  return new_weight<Int8>(scratch, part, rows);
}

}  // namespace fastmc::FASTMC_ISA
