// Integer division by a number that is known before the launch, as a multiplication and a shift. A GPU has no
// instruction for integer division, and the two dozen that the compiler emits would delay every block's first load.
#pragma once

#include <cstdint>

namespace fastmc::gpu {

// For 0 <= n < 2^31, n / value is (n + (n * multiplier >> 32)) >> shift. `divide` in memory.cuh does that.
struct Divisor {
  int value;
  uint32_t multiplier, shift;
};

// 2^32 + multiplier is the first integer above 2^(32 + shift) / value. Nothing may be divided by a value of 0.
inline Divisor divisor_of(int value) {
  if (value == 0) return {};
  uint32_t shift = 0;
  while ((int64_t(1) << shift) < value) ++shift;
  return {value, uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1), shift};
}

}  // namespace fastmc::gpu
