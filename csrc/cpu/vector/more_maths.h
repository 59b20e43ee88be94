// The vectorised functions that traced cells and Transformer layers need beyond those of maths.h. Each takes any
// argument, is accurate to a few units in the last place unless it says otherwise, and propagates NaN.
#pragma once

#include <cmath>

#include "cpu/vector/maths.h"

namespace fastmc::FASTMC_ISA {

FASTMC_INLINE Vec with_sign_of(Vec magnitude, Vec sign) { return Vec(UInts(magnitude) | (UInts(sign) & 0x80000000u)); }

// Rounds to the nearest integer, and a tie to the even one. From 2^23 on, every float is an integer.
FASTMC_INLINE Vec round(Vec x) { return abs(x) < 0x1p23f ? with_sign_of((abs(x) + 0x1p23f) - 0x1p23f, x) : x; }

FASTMC_INLINE Vec floor(Vec x) { return round(x) > x ? round(x) - 1 : round(x); }

FASTMC_INLINE Vec sqrt(Vec x) {
#if defined(FASTMC_AVX512)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);
#elif defined(FASTMC_AVX2)
  return _mm256_sqrt_ps(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// Unlike `exp`, this overflows to infinity.
FASTMC_INLINE Vec exp_of_any(Vec x) {
  return exp(min(splat(88), x > 87 ? x - 1 : x)) * (x > 87 ? splat(2.71828183f) : splat(1));
}

FASTMC_INLINE Vec expm1(Vec x) {
  const Exponential e = split_exp(min(splat(40), max(splat(-40), x)));
  return x > 40 ? exp_of_any(x) : e.power * e.fraction + (e.power - 1);
}

// With x = 2^n * m and m near 1, log(x) = n ln 2 + 2 atanh((m - 1) / (m + 1)).
FASTMC_INLINE Vec log(Vec x) {
  constexpr uint32_t kRootHalf = 0x3F3504F3;  // the bits of sqrt(1/2), the smallest m
  const Ints n = Ints(UInts(x) - kRootHalf) >> 23;
  const Vec m = Vec(UInts(x) - (UInts(n) << 23)), s = (m - 1) / (m + 1), s2 = s * s;
  const Vec series = s * (2 + s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7 + s2 * (2.f / 9)))));
  const Vec result = __builtin_convertvector(n, Vec) * 0.693147181f + series;
  return x > 0 ? (x == kInfinity ? x : result) : x == 0 ? splat(-kInfinity) : splat(NAN);
}

// The second term puts back what the sum with 1 has rounded away.
FASTMC_INLINE Vec log1p(Vec x) {
  const Vec sum = 1 + x;
  return log(sum) + ((sum > 0) & (sum < kInfinity) ? (x - (sum - 1)) / sum : Vec{});
}

// log(sigmoid(x)) = min(x, 0) - log(1 + z) with z = e^-|x|, and that logarithm is 2 atanh(z / (2 + z)).
FASTMC_INLINE Vec logsigmoid(Vec x) {
  const Vec z = exp(-abs(x)), s = z / (2 + z), s2 = s * s, s4 = s2 * s2;
  const Vec high = (2.f / 9 + s2 * (2.f / 11)) + s4 * (2.f / 13 + s2 * (2.f / 15));
  return min(Vec{}, x) - s * ((2 + s2 * (2.f / 3)) + s4 * ((2.f / 5 + s2 * (2.f / 7)) + s4 * high));
}

// Near 0 this is the Taylor series. Elsewhere it is formula 7.1.26 of Abramowitz and Stegun, with an error of 2e-7.
FASTMC_INLINE Vec erf(Vec x) {
  const Vec x2 = x * x, t = 1 / (1 + 0.3275911f * abs(x));
  const Vec near =
      x * 1.12837917f * (1 + x2 * (-1.f / 3 + x2 * (0.1f + x2 * (-1.f / 42 + x2 * (1.f / 216 - x2 * (1.f / 1320))))));
  const Vec tail =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return x2 < 0.25f ? near : with_sign_of(1 - tail * exp(-x2), x);
}

FASTMC_INLINE Vec gelu(Vec x) { return 0.5f * x * (1 + erf(x * 0.707106781f)); }

// Returns sin(x), or cos(x), with an absolute error of 2e-7. It subtracts a multiple of pi, and sums the Taylor series.
template <bool kIsCosine>
FASTMC_INLINE Vec sine(Vec x) {
  if (reduce_max(abs(x) > 1e4f ? splat(1) : Vec{}) > 0) {
    for (int i = 0; i < kLanes; ++i) x[i] = kIsCosine ? std::cos(x[i]) : std::sin(x[i]);
    return x;
  }
  const Vec half_turns = round(x * 0.318309886f + (kIsCosine ? 0.5f : 0)), n = half_turns - (kIsCosine ? 0.5f : 0);
  // Pi is split in three. The first two parts have so few bits that their products with n are exact.
  const Vec r = ((x - n * 3.140625f) - n * 9.67502594e-4f) - n * 1.50995799e-7f, r2 = r * r;
  const Vec high = 1.f / 362880 + r2 * (-1.f / 39916800 + r2 * (1.f / 6227020800.f));
  const Vec series = r + r * r2 * (-1.f / 6 + r2 * (1.f / 120 + r2 * (-1.f / 5040 + r2 * high)));
  return Vec(UInts(series) ^ UInts(half_turns + 0x1.8p23f) << 31);
}

}  // namespace fastmc::FASTMC_ISA
