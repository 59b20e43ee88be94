// The emulator's version of csrc/cuda/ptx.cuh. It replaces that file by coming first on the include path.
#pragma once

#include <cmath>
#include <type_traits>

#include "builtins.h"

namespace fastmc::gpu::ptx {

constexpr bool kAmpere = true;

inline void* shared_memory() { return emulator::shared_memory(); }

inline uint32_t thread_index() { return threadIdx.x; }

inline uint32_t shared_address(const void* pointer) {
  return uint32_t(static_cast<const char*>(pointer) - static_cast<const char*>(shared_memory()));
}

inline void* pointer_to(uint32_t address) { return static_cast<char*>(shared_memory()) + address; }

inline void store_shared(uint32_t address, uint32_t value) { *static_cast<uint32_t*>(pointer_to(address)) = value; }

inline void copy_async(void* to, const void* from, bool in_bounds) {
  emulator::start_copy(to, in_bounds ? from : nullptr);
}

inline void wait_for_copies() { emulator::complete_copies(); }

inline uint32_t low_bits(uint32_t count) { return count < 32 ? (1u << count) - 1 : ~0u; }

inline int reduce_min(int value) {
  for (int distance = 1; distance < 32; distance *= 2) value = min(value, __shfl_xor_sync(0xFFFFFFFF, value, distance));
  return value;
}

template <bool kTransposed>
void load_matrices(uint32_t (&to)[4], uint32_t row) {
  emulator::load_matrices(to, pointer_to(row), kTransposed);
}

template <class Element>
void mma(float& c0, float& c1, float& c2, float& c3, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  float c[] = {c0, c1, c2, c3};
  const uint32_t b[] = {b0, b1};
  emulator::mma(c, a, b, std::is_same_v<Element, __nv_bfloat16>);
  c0 = c[0], c1 = c[1], c2 = c[2], c3 = c[3];
}

inline float square_root(float x) { return std::sqrt(x); }

inline float exp2(float x) { return x < -126 ? 0.f : std::exp2(x); }

}  // namespace fastmc::gpu::ptx
