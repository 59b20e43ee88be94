// exp, sigmoid and tanh, each within a few units in the last place. NaN passes through all of them.
#pragma once

#include "cpu/kernels/simd.h"

namespace fastmc::FASTMC_ISA {

// e^x as power * (1 + fraction).
struct Exponential {
  Vec power, fraction;
};

// For x from -88, where the power becomes 0, to 88.
FASTMC_INLINE Exponential split_exp(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer in the low bits; the 127 is the exponent's bias.
  constexpr float kRounder = 12582912.f + 127;
  const Vec biased = x * 1.44269504f + kRounder, whole = biased - kRounder;
  // ln 2 in two parts, the first so short that its product is exact.
  const Vec r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f;
  // A minimax fit of e^r - 1 for |r| <= ln(2) / 2, in halves that can run side by side.
  const Vec square = r * r;
  const Vec low = r * 0.166665432f + 0.499999981f;
  const Vec high = square * 0.00138825101f + (r * 0.00836658034f + 0.0416672018f);
  return {Vec(Words(biased) << 23), square * (square * high + low) + r};
}

// For x up to 88. Exactly 0 from -88 down to minus infinity.
FASTMC_INLINE Vec exp(Vec x) {
  const Exponential e = split_exp(max(splat(-88), x));
  return e.power * (1 + e.fraction);
}

FASTMC_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(min(splat(88), -x))); }

// Through e^2x - 1, which stays accurate near 0.
FASTMC_INLINE Vec tanh(Vec x) {
  const Exponential e = split_exp(min(splat(40), max(splat(-40), x + x)));
  const Vec less_one = e.power * e.fraction + (e.power - 1);
  return less_one / (less_one + 2);
}

}  // namespace fastmc::FASTMC_ISA
