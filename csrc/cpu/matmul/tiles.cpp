// A block of up to 2 by 2 tiles of sums stays in registers 0 to 3, while registers 4 and 5 take the left operand and 6
// and 7 the right. The same code runs on the processor's instructions and on an imitation of them.
#include "cpu/matmul/tiles.h"

namespace fastmc::FASTMC_ISA {
namespace {

#if defined(FASTMC_AVX512) && defined(FASTMC_ASSEMBLES_MATRIX_UNITS)
// These are not the intrinsics, because GCC's do not tell the compiler that they read memory.
struct Hardware {
  Hardware() { prepare_tiles(); }

  template <int kTile>
  FASTMC_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  FASTMC_INLINE void load(Matrix from) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from.data), "r"(from.stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  FASTMC_INLINE void store(Matrix to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to.data), "r"(to.stride), "i"(kTile) : "memory");
  }
  template <TileWords kWords, int kSums, int kLeft, int kRight>
  FASTMC_INLINE void add_product() {
    if constexpr (kWords == TileWords::kBFloat16) {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
    } else {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
    }
  }
};
#endif

// It reads and writes exactly the memory that the instructions do, so the sanitizers can check that.
class Software {
 public:
  template <int kTile>
  void zero() {
    std::memset(tiles_[kTile], 0, sizeof tiles_[kTile]);
  }
  template <int kTile>
  void load(Matrix from) {
    for (int row = 0; row < kTileSide; ++row) std::memcpy(tiles_[kTile][row], from[row], 4 * kTileSide);
  }
  template <int kTile>
  void store(Matrix to) {
    for (int row = 0; row < kTileSide; ++row) std::memcpy(to[row], tiles_[kTile][row], 4 * kTileSide);
  }
  template <TileWords kWords, int kSums, int kLeft, int kRight>
  void add_product() {
    add_product(kWords, tiles_[kSums], tiles_[kLeft], tiles_[kRight]);
  }

 private:
  using Tile = float[kTileSide][kTileSide];

  __attribute__((noinline)) static void add_product(TileWords words, Tile& sums, const Tile& left, const Tile& right) {
    for (int row = 0; row < kTileSide; ++row) {
      for (int column = 0; column < kTileSide; column += kLanes) {
        Vec sum = FASTMC_ISA::load(sums[row] + column);
        for (int k = 0; k < kTileSide; ++k) {
          const UInts a = UInts(splat_bits(left[row] + k)), b = UInts(FASTMC_ISA::load(right[k] + column));
          if (words == TileWords::kBFloat16) {
            sum += Vec(a << 16) * Vec(b << 16) + Vec(a & 0xFFFF0000u) * Vec(b & 0xFFFF0000u);
            continue;
          }
          for (int shift = 0; shift < 32; shift += 8) {
            sum = Vec(Ints(sum) + Ints(a >> shift & 0xFF) * (Ints(b << (24 - shift)) >> 24));
          }
        }
        FASTMC_ISA::store(sums[row] + column, sum);
      }
    }
  }

  Tile tiles_[8];
};

// Computes a block of kRows by kColumns whole tiles.
template <class Unit, TileWords kWords, int kRows, int kColumns>
void run_block(Unit& unit, int64_t words, Matrix left, Matrix right, Matrix result, Matrix addend) {
  const auto for_each_tile = [](auto visit) __attribute__((always_inline)) {
    visit(std::integral_constant<int, 0>(), 0, 0);
    if (kColumns > 1) visit(std::integral_constant<int, 1>(), 0, kTileSide);
    if (kRows > 1) visit(std::integral_constant<int, 2>(), kTileSide, 0);
    if (kRows > 1 && kColumns > 1) visit(std::integral_constant<int, 3>(), kTileSide, kTileSide);
  };
  for_each_tile([&](auto tile, int64_t row, int64_t column) {
    constexpr int kTile = decltype(tile)::value;
    addend.data ? unit.template load<kTile>(addend.from_row(row).from_column(column)) : unit.template zero<kTile>();
  });
  for (int64_t k = 0; k < words; k += kTileSide) {
    unit.template load<4>(left.from_column(k));
    unit.template load<6>({from_line(right, k)[0], kStripColumns});
    unit.template add_product<kWords, 0, 4, 6>();
    if (kColumns > 1) {
      unit.template load<7>({from_line(right, k)[1], kStripColumns});
      unit.template add_product<kWords, 1, 4, 7>();
    }
    if (kRows > 1) {
      unit.template load<5>(left.from_row(kTileSide).from_column(k));
      unit.template add_product<kWords, 2, 5, 6>();
      if (kColumns > 1) unit.template add_product<kWords, 3, 5, 7>();
    }
  }
  for_each_tile([&](auto tile, int64_t row, int64_t column) {
    unit.template store<decltype(tile)::value>(result.from_row(row).from_column(column));
  });
}

template <class Unit, TileWords kWords>
void run_blocks(const GemmShape& shape, Matrix left, Matrix right, Matrix result, Matrix addend) {
  constexpr int64_t kBlock = 2 * kTileSide;
  static constexpr decltype(&run_block<Unit, kWords, 1, 1>) kKernels[2][2] = {
      {run_block<Unit, kWords, 1, 1>, run_block<Unit, kWords, 1, 2>},
      {run_block<Unit, kWords, 2, 1>, run_block<Unit, kWords, 2, 2>}};
  Unit unit;
  alignas(64) float edge_sums[kBlock * kBlock] = {};
  const Matrix edge{edge_sums, kBlock};
  for (int64_t column = 0; column < shape.columns; column += kBlock) {
    const int64_t columns = smaller(kBlock, round_to_vectors(shape.columns) - column);
    const Matrix strips = right.from_row(column / kStripColumns);
    for (int64_t row = 0; row < shape.rows; row += kBlock) {
      const int64_t rows = smaller(kBlock, shape.rows - row);
      const auto kernel = kKernels[rows > kTileSide][columns > kTileSide];
      const Matrix to = result.from_row(row).from_column(column);
      const Matrix from = addend.data ? addend.from_row(row).from_column(column) : addend;
      if (rows % kTileSide == 0 && columns % kTileSide == 0) {
        kernel(unit, shape.depth, left.from_row(row), strips, to, from);
        continue;
      }
      // A tile is always read and written whole, so a partial one goes through a buffer.
      if (from.data) read(from, first_rows(rows), columns, edge);
      kernel(unit, shape.depth, left.from_row(row), strips, edge, from.data ? edge : from);
      read(edge, first_rows(rows), columns, to);
    }
  }
}

template <class Unit>
void run_on(TileWords words, const GemmShape& shape, Matrix left, Matrix right, Matrix result, Matrix addend) {
  const auto run =
      words == TileWords::kInt8 ? run_blocks<Unit, TileWords::kInt8> : run_blocks<Unit, TileWords::kBFloat16>;
  run(shape, left, right, result, addend);
}

}  // namespace

void multiply_tiles(TileWords words, const GemmShape& shape, Matrix left, Matrix right, Matrix result, Matrix addend) {
  count_product();
#if defined(FASTMC_AVX512) && defined(FASTMC_ASSEMBLES_MATRIX_UNITS)
  if (matrix_unit() == MatrixUnit::kTiles) return run_on<Hardware>(words, shape, left, right, result, addend);
#endif
  run_on<Software>(words, shape, left, right, result, addend);
}

}  // namespace fastmc::FASTMC_ISA
