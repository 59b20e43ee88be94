#include "cpu/runtime/matrix_unit.h"

#include <algorithm>
#include <atomic>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace fastmc {
namespace {

struct Features {
  bool vnni = false, dot_products = false, tiles = false, is_amd = false;
};

Features read_features() {
  Features features;
#ifdef __x86_64__
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  features.vnni = c >> 11 & 1;
  features.tiles = (d >> 22 & 1) && (d >> 24 & 1) && (d >> 25 & 1);  // AMX-BF16, AMX-TILE and AMX-INT8
  features.dot_products = a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  __builtin_cpu_init();
  features.is_amd = __builtin_cpu_is("amd");
#endif
  return features;
}

const Features features = read_features();

MatrixUnit fastest_unit() {
#ifdef FASTMC_ASSEMBLES_MATRIX_UNITS
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  if (!features.dot_products) return MatrixUnit::kNone;       // Both units need its conversion to bfloat16.
  if (features.tiles && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return MatrixUnit::kTiles;
  if (features.is_amd) return MatrixUnit::kDotProducts;
#endif
  return MatrixUnit::kNone;
}

std::atomic<bool> is_allowed{false}, is_forced{false};
std::atomic<MatrixUnit> forced_unit{MatrixUnit::kNone};
std::atomic<int64_t> products{0};
[[maybe_unused]] thread_local bool has_tiles_configured = false;

// Returns the terms for a call, given whether its sizes suit each unit. Three terms on the dot products would be slower
// than float32.
int terms_for(Precision precision, bool suits_dot_products, bool suits_tiles) {
  if (precision == Precision::kHighest) return 0;
  const MatrixUnit unit = matrix_unit();
  if (unit == MatrixUnit::kNone) return 0;
  if (unit == MatrixUnit::kDotProducts) return precision == Precision::kMedium && (suits_dot_products || is_forced);
  if (!suits_tiles && !is_forced) return 0;
  return precision == Precision::kMedium ? 1 : 3;
}

}  // namespace

bool processor_has_tiles() { return features.tiles; }

bool processor_has_vnni() { return features.vnni; }

MatrixUnit matrix_unit() {
  if (is_forced) return forced_unit;
  if (!is_allowed) return MatrixUnit::kNone;
  static const MatrixUnit fastest = fastest_unit();
  return fastest;
}

void allow_matrix_unit(bool allowed) { is_allowed = allowed, is_forced = false; }

void force_matrix_unit(MatrixUnit unit) { forced_unit = unit, is_forced = true; }

// The sizes for the dot products are measured. Those for the tiles are where prototypes of these kernels won on
// Sapphire Rapids.

int terms_for_recurrence(Precision precision, int64_t batch, int64_t hidden_size) {
  return terms_for(precision, hidden_size >= 48, batch >= 32 && hidden_size >= 128 && hidden_size <= 1024);
}

int terms_for_attention(Precision precision, int64_t queries, int64_t keys) {
  return terms_for(precision, queries >= 32 && keys >= 64, std::min(queries, keys) >= 1024);
}

int terms_for_bi_attention(Precision precision, int64_t query_length, int64_t width) {
  return terms_for(precision, query_length >= 16 && width >= 64, false);
}

int terms_for_similarity(Precision precision, int64_t context_length, int64_t width) {
  return terms_for(precision, context_length >= 32 && width >= 32, false);
}

bool repays_rounding(int64_t out_features, int64_t in_features, int64_t rows) {
  return is_forced || (std::min(out_features, in_features) >= 16 && rows >= 8);
}

void prepare_tiles() {
#ifdef FASTMC_ASSEMBLES_MATRIX_UNITS
  // All eight tiles have 16 rows of 64 bytes.
  static constexpr struct alignas(64) {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } kConfiguration{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  if (!has_tiles_configured) asm volatile("ldtilecfg %0" : : "m"(kConfiguration) : "memory");
  has_tiles_configured = true;
#endif
}

void release_tiles() {
#ifdef FASTMC_ASSEMBLES_MATRIX_UNITS
  if (has_tiles_configured) asm volatile("tilerelease" : : : "memory");
  has_tiles_configured = false;
#endif
}

void count_product() {
  if (is_forced.load(std::memory_order_relaxed)) products.fetch_add(1, std::memory_order_relaxed);
}

int64_t counted_products() { return products; }

}  // namespace fastmc
