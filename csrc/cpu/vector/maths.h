// Vectorised exp, sigmoid and tanh. Each is accurate to a few units in the last place, and propagates NaN.
#pragma once

#include "cpu/vector/simd.h"

namespace fastmc::FASTMC_ISA {

// Represents e^x as power * (1 + fraction), where `power` is a power of two.
struct Exponential {
  Vec power, fraction;
};

// Writes x = n ln 2 + r, and returns 2^n and e^r - 1. It is valid for x from -88, where the power becomes 0, to 88.
FASTMC_INLINE Exponential split_exp(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer in the low bits; the 127 is the exponent's bias.
  constexpr float kRounder = 12582912.f + 127;
  const Vec biased = x * 1.44269504f + kRounder, n = biased - kRounder;
  // ln 2 is split in two (Cody-Waite). The first part has so few bits that its product with n is exact.
  const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  // This is a minimax polynomial for e^r - 1 on |r| <= ln(2) / 2. Its two halves are independent, so they overlap.
  const Vec r2 = r * r;
  const Vec low = r * 0.166665432f + 0.499999981f;
  const Vec high = r2 * 0.00138825101f + (r * 0.00836658034f + 0.0416672018f);
  return {Vec(UInts(biased) << 23), r2 * (r2 * high + low) + r};
}

// This is valid for x up to 88. It returns exactly 0 from -88 down to minus infinity.
FASTMC_INLINE Vec exp(Vec x) {
  const Exponential e = split_exp(max(splat(-88), x));
  return e.power * (1 + e.fraction);
}

FASTMC_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(min(splat(88), -x))); }

// tanh(x) = (e^2x - 1) / (e^2x + 1). Computing e^2x - 1 directly avoids cancellation near 0.
FASTMC_INLINE Vec tanh(Vec x) {
  const Exponential e = split_exp(min(splat(40), max(splat(-40), x + x)));
  const Vec expm1 = e.power * e.fraction + (e.power - 1);
  return expm1 / (expm1 + 2);
}

}  // namespace fastmc::FASTMC_ISA
