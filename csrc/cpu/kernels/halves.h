// Vectors of float16 and bfloat16 bit patterns, to and from float32. Narrowing rounds to nearest even.
#pragma once

#include "cpu/kernels/simd.h"

namespace fastmc::FASTMC_ISA {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

// The first `count` <= kLanes values, and zeros.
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

FASTMC_INLINE Words widen(Halves x) {
#if defined(FASTMC_AVX512)
  return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x)));
#elif defined(FASTMC_AVX2)
  return Words(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

FASTMC_INLINE Halves narrow(Words x) {
#ifdef FASTMC_AVX512
  return Halves(_mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(x)));
#else
  return __builtin_convertvector(x, Halves);
#endif
}

struct BFloat16 {
  static FASTMC_INLINE Vec to_float(Halves x) { return Vec(widen(x) << 16); }

  static FASTMC_INLINE Halves from_float(Vec x) {
    const Words bits = Words(x), rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return narrow(x == x ? rounded : Words{} + 0x7FC0);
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
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static FASTMC_INLINE Vec to_float(Halves x) {
    const Words bits = widen(x);
    const Ints magnitude = Ints(bits & 0x7FFF);
    const Words normal = (Words(magnitude) << 13) + kRebias;
    const Words subnormal = Words(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
    const Words unsigned_bits = magnitude < 0x400 ? subnormal : magnitude >= 0x7C00 ? normal + kRebias : normal;
    return Vec(unsigned_bits | (bits & 0x8000) << 16);
  }

  static FASTMC_INLINE Halves from_float(Vec x) {
    const Vec size = min(splat(65536), abs(x));  // 2^16 lands on infinity's pattern
    const Words bits = Words(size), normal = (bits - kRebias + 0xFFF + ((bits >> 13) & 1)) >> 13;
    // Next to 0.5, float32 is spaced as subnormal float16 is, so the addition does the rounding.
    const Words subnormal = Words(size + 0.5f) - Words(splat(0.5f));
    const Words magnitude = x != x ? Words{} + 0x7E00 : size < 0x1p-14f ? subnormal : normal;
    return narrow(magnitude | ((Words(x) >> 16) & 0x8000));
  }
#endif
};

}  // namespace fastmc::FASTMC_ISA
