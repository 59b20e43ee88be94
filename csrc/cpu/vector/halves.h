// Converts vectors of float16 and bfloat16 bit patterns to and from float32, rounding to nearest even.
#pragma once

#include "cpu/vector/simd.h"

namespace fastmc::FASTMC_ISA {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

// Loads `count` <= kLanes values, and zeros the other lanes.
FASTMC_INLINE Halves load_halves(const char* from, int64_t count) {
#ifdef FASTMC_AVX512
  return Halves(_mm256_maskz_loadu_epi16(__mmask16((1u << count) - 1), from));
#else
  Halves x{};
  std::memcpy(&x, from, 2 * count);
  return x;
#endif
}

FASTMC_INLINE void store_halves(char* to, Halves x, int64_t count) {
#ifdef FASTMC_AVX512
  _mm256_mask_storeu_epi16(to, __mmask16((1u << count) - 1), __m256i(x));
#else
  std::memcpy(to, &x, 2 * count);
#endif
}

// zero_extend and truncate change the size of the integer lanes, and do not interpret the bits.
FASTMC_INLINE UInts zero_extend(Halves x) {
#if defined(FASTMC_AVX512)
  return UInts(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x)));
#elif defined(FASTMC_AVX2)
  return UInts(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, UInts);
#endif
}

FASTMC_INLINE Halves truncate(UInts x) {
#ifdef FASTMC_AVX512
  return Halves(_mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(x)));
#else
  return __builtin_convertvector(x, Halves);
#endif
}

struct BFloat16 {
  static FASTMC_INLINE Vec to_float(Halves x) { return Vec(zero_extend(x) << 16); }

  static FASTMC_INLINE Halves from_float(Vec x) {
    const UInts bits = UInts(x), rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return truncate(x == x ? rounded : UInts{} + 0x7FC0);
  }
};

struct Float16 {
#if defined(FASTMC_AVX512)
  static FASTMC_INLINE Vec to_float(Halves x) { return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(x)); }
  static FASTMC_INLINE Halves from_float(Vec x) { return Halves(_mm512_maskz_cvtps_ph(0xFFFF, x, 0)); }
#elif defined(FASTMC_AVX2)
  static FASTMC_INLINE Vec to_float(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
  static FASTMC_INLINE Halves from_float(Vec x) { return Halves(_mm256_cvtps_ph(x, 0)); }
#else
  // Without F16C, the conversions use integer arithmetic. kRebias is the difference between the two exponent biases.
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static FASTMC_INLINE Vec to_float(Halves x) {
    const UInts bits = zero_extend(x);
    const Ints magnitude = Ints(bits & 0x7FFF);
    const UInts normal = (UInts(magnitude) << 13) + kRebias;
    const UInts subnormal = UInts(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
    const UInts unsigned_bits = magnitude < 0x400 ? subnormal : magnitude >= 0x7C00 ? normal + kRebias : normal;
    return Vec(unsigned_bits | (bits & 0x8000) << 16);
  }

  static FASTMC_INLINE Halves from_float(Vec x) {
    const Vec abs_x = min(splat(65536), abs(x));  // 2^16 lands on infinity's pattern
    const UInts bits = UInts(abs_x), normal = (bits - kRebias + 0xFFF + ((bits >> 13) & 1)) >> 13;
    // Next to 0.5, float32 is spaced as subnormal float16 is, so the addition does the rounding.
    const UInts subnormal = UInts(abs_x + 0.5f) - UInts(splat(0.5f));
    const UInts magnitude = x != x ? UInts{} + 0x7E00 : abs_x < 0x1p-14f ? subnormal : normal;
    return truncate(magnitude | ((UInts(x) >> 16) & 0x8000));
  }
#endif
};

// These load a whole vector of a row as float32 or, given a count, its first lanes.
struct FloatRow {
  template <class... Count>
  static FASTMC_INLINE Vec get(const char* row, int64_t column, Count... count) {
    return load(reinterpret_cast<const float*>(row) + column, count...);
  }
};

template <class Half>
struct HalfRow {
  static FASTMC_INLINE Vec get(const char* row, int64_t column, int64_t count = kLanes) {
    return Half::to_float(load_halves(row + 2 * column, count));
  }
};

}  // namespace fastmc::FASTMC_ISA
