// Wrappers for all the inline PTX and for dynamic shared memory. The emulator replaces this one file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace fastmc::gpu::ptx {

// Whether the code being compiled may use cp.async, redux and mma.m16n8k16.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kAmpere = false;
#else
constexpr bool kAmpere = true;
#endif

__device__ __forceinline__ void* shared_memory() {
  extern __shared__ __align__(128) uint4 dynamic_shared[];
  return dynamic_shared;
}

// Returns threadIdx.x. From sm_100 on, the register is read afresh each time. The compiler would otherwise hoist every
// value derived from it, and spill those values in the tall kernels' main loops.
__device__ __forceinline__ uint32_t thread_index() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
#else
  return threadIdx.x;
#endif
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void store_shared(uint32_t address, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

// Starts to copy 16 aligned bytes to shared memory. If `in_bounds` is false, it writes zeros and reads nothing. Before
// sm_80 the copy is synchronous.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool in_bounds) {
  if constexpr (kAmpere) {
    asm volatile(
        "{\n"
        "  .reg .pred ignore_source;\n"
        "  setp.eq.u32 ignore_source, %2, 0;\n"
        "  cp.async.cg.shared.global [%0], [%1], 16, ignore_source;\n"
        "}" ::"r"(shared_address(to)),
        "l"(__cvta_generic_to_global(from)), "r"(uint32_t(in_bounds))
        : "memory");
  } else {
    *static_cast<uint4*>(to) = in_bounds ? *static_cast<const uint4*>(from) : uint4{};
  }
}

// Waits for this thread's copies. Other threads see them after a barrier.
__device__ __forceinline__ void wait_for_copies() {
  if constexpr (kAmpere) asm volatile("cp.async.wait_all;" ::: "memory");
}

// Returns a mask of the lowest `count` bits, or of all bits if `count` is 32 or more. A C++ shift would need a test for
// that case.
__device__ __forceinline__ uint32_t low_bits(uint32_t count) {
  uint32_t bits;
  asm("shf.l.clamp.b32 %0, 0xFFFFFFFF, 0, %1;" : "=r"(bits) : "r"(count));
  return bits;
}

// Returns the minimum over the warp.
__device__ __forceinline__ int reduce_min(int value) {
  int minimum;
  asm volatile("redux.sync.min.s32 %0, %1, 0xFFFFFFFF;" : "=r"(minimum) : "r"(value));
  return minimum;
}

// ldmatrix: loads four 8x8 matrices of 16-bit elements. Lane 8m + r gives the shared address of row r of matrix m.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

// C [16,8] += A [16,16] B [16,8], summed in float32.
template <class Element>
__device__ __forceinline__ void mma(float& c0, float& c1, float& c2, float& c3, const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  if constexpr (std::is_same_v<Element, __half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// Returns an approximate square root, in one instruction.
__device__ __forceinline__ float square_root(float x) {
  float result;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Returns 2^x within two units in the last place. Subnormal results become 0.
__device__ __forceinline__ float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace fastmc::gpu::ptx
