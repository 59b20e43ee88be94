#include "instructions.h"

#include <cuda_fp16.h>

#include <cstring>
#include <vector>

#include "layouts.h"
#include "machine.h"

namespace emulator {

int bank_conflicts = 0;

namespace {

constexpr int kLanes = 32;

template <class Operands>
struct Lanes {
  void* const* operands;
  Operands& operator[](int lane) const { return *static_cast<Operands*>(operands[lane]); }
};

struct Exchange {
  uint32_t value;
  int source;
  uint32_t result;
};

struct MatrixLoad {
  uint16_t* to;
  const uint16_t* row;
};

template <bool kTransposed>
void run_ldmatrix(void* const* operands) {
  const Lanes<MatrixLoad> lanes{operands};
  // A matrix is read in one pass only if its eight rows of 16 bytes cover all 128 bytes of the banks.
  for (int first = 0; first < kLanes; first += 8) {
    unsigned covered = 0;
    for (int row = 0; row < 8; ++row) covered |= 1u << reinterpret_cast<uintptr_t>(lanes[first + row].row) / 16 % 8;
    bank_conflicts += covered != 0xFF;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int element = 0; element < 8; ++element) {
      const auto [source_lane, column] = ldmatrix(lane, element, kTransposed);
      lanes[lane].to[element] = lanes[source_lane].row[column];
    }
  }
}

struct Product {
  float* c;
  const uint16_t *a, *b;
};

// Returns the float32 value of each 16-bit pattern.
std::vector<float> value_table(bool bfloat16) {
  std::vector<float> table(1 << 16);
  for (uint32_t bits = 0; bits < table.size(); ++bits) {
    const uint32_t widened = bits << 16;
    std::memcpy(&table[bits], &widened, sizeof widened);
    if (!bfloat16) table[bits] = __half2float(__half_raw{uint16_t(bits)});
  }
  return table;
}

// This sums in float32 with IEEE rounding, which real tensor cores do not reproduce exactly.
template <bool kBFloat16>
void run_mma(void* const* operands) {
  static const std::vector<float> value_of = value_table(kBFloat16);
  const Lanes<Product> lanes{operands};
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int element = 0; element < 8; ++element) {
      a[mma_a(lane, element).row][mma_a(lane, element).column] = value_of[lanes[lane].a[element]];
    }
    for (int element = 0; element < 4; ++element) {
      b[mma_b(lane, element).row][mma_b(lane, element).column] = value_of[lanes[lane].b[element]];
    }
  }
  for (int k = 0; k < 16; ++k) {
    for (int m = 0; m < 16; ++m) {
      for (int n = 0; n < 8; ++n) product[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int element = 0; element < 4; ++element) {
      lanes[lane].c[element] += product[mma_c(lane, element).row][mma_c(lane, element).column];
    }
  }
  ++current_launch().mma_count;
}

}  // namespace

void sync_warp() {
  warp_collective([](void* const*) {}, nullptr);
}

uint32_t shuffle(uint32_t value, int source_lane) {
  if (source_lane < 0 || source_lane >= kLanes) fault("a shuffle from outside the warp");
  Exchange operands{value, source_lane, 0};
  auto run = [](void* const* operands) {
    const Lanes<Exchange> lanes{operands};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane].result = lanes[lanes[lane].source].value;
  };
  warp_collective(run, &operands);
  return operands.result;
}

uint32_t ballot(bool predicate) {
  Exchange operands{predicate, 0, 0};
  auto run = [](void* const* operands) {
    const Lanes<Exchange> lanes{operands};
    uint32_t votes = 0;
    for (int lane = 0; lane < kLanes; ++lane) votes |= lanes[lane].value << lane;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane].result = votes;
  };
  warp_collective(run, &operands);
  return operands.result;
}

void load_matrices(uint32_t* to, const void* row, bool transposed) {
  check_shared_vector(row);
  MatrixLoad operands{reinterpret_cast<uint16_t*>(to), static_cast<const uint16_t*>(row)};
  warp_collective(transposed ? run_ldmatrix<true> : run_ldmatrix<false>, &operands);
}

void mma(float* c, const uint32_t* a, const uint32_t* b, bool bfloat16) {
  if (settings.architecture < 80) fault("mma.m16n8k16 needs sm_80");
  Product operands{c, reinterpret_cast<const uint16_t*>(a), reinterpret_cast<const uint16_t*>(b)};
  warp_collective(bfloat16 ? run_mma<true> : run_mma<false>, &operands);
}

}  // namespace emulator
