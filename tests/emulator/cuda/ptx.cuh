// Stands in for csrc/cuda/ptx.cuh, by coming first on the include path.
#pragma once

#include <cmath>
#include <type_traits>

#include "builtins.h"

namespace fastmc::gpu::ptx {

constexpr bool kAmpere = true;

inline void* shared_memory() { return emulator::shared_memory(); }

inline void copy_async(void* to, const void* from, bool real) { emulator::start_copy(to, real ? from : nullptr); }

inline void wait_for_copies() { emulator::land_copies(); }

template <bool kTransposed>
void load_matrices(uint32_t (&to)[4], const void* row) {
  emulator::load_matrices(to, row, kTransposed);
}

template <class Element>
void mma(float& c0, float& c1, float& c2, float& c3, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  float c[] = {c0, c1, c2, c3};
  const uint32_t b[] = {b0, b1};
  emulator::mma(c, a, b, std::is_same_v<Element, __nv_bfloat16>);
  c0 = c[0], c1 = c[1], c2 = c[2], c3 = c[3];
}

inline float exp2(float x) { return x < -126 ? 0.f : std::exp2(x); }

}  // namespace fastmc::gpu::ptx
