// The keywords, variables and intrinsics that nvcc predefines for device code, implemented on the emulator.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "instructions.h"
#include "machine.h"

#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __forceinline__ inline
#define __grid_constant__ &
#define __launch_bounds__(...)

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

[[noreturn]] inline void __trap() { emulator::fault("a trap"); }
inline void __syncthreads() { emulator::block_barrier(); }
inline void __syncwarp() { emulator::sync_warp(); }

// One block runs at a time, so its threads can share a static flag.
inline bool __syncthreads_or(bool predicate) {
  static bool any;
  any = false;
  __syncthreads();
  any |= predicate;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  return result;
}

inline void require_all_lanes(unsigned lanes) {
  if (lanes != 0xFFFFFFFF) emulator::fault("the emulator runs collectives only for whole warps");
}

template <class Value>
Value __shfl_sync(unsigned lanes, Value value, int source) {
  require_all_lanes(lanes);
  return __builtin_bit_cast(Value, emulator::shuffle(__builtin_bit_cast(uint32_t, value), source));
}

template <class Value>
Value __shfl_xor_sync(unsigned lanes, Value value, int distance) {
  return __shfl_sync(lanes, value, int(threadIdx.x % 32) ^ distance);
}

inline unsigned __ballot_sync(unsigned lanes, bool predicate) {
  require_all_lanes(lanes);
  return emulator::ballot(predicate);
}

inline bool __any_sync(unsigned lanes, bool predicate) { return __ballot_sync(lanes, predicate); }
