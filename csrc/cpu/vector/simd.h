// The SIMD vector type and its basic operations. It is built on the GCC and Clang vector extensions, so one source
// serves every instruction set, and intrinsics appear only where they are faster.
//
// Define FASTMC_LANES to test a vector length that the processor lacks.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#if defined(FASTMC_LANES)
#elif defined(__AVX512F__)
#define FASTMC_LANES 16
#define FASTMC_AVX512
#elif defined(__AVX2__)
#define FASTMC_LANES 8
#define FASTMC_AVX2
#else
#define FASTMC_LANES 4
#endif

#define FASTMC_INLINE inline __attribute__((always_inline))
#define FASTMC_UNROLL _Pragma("GCC unroll 16")

namespace fastmc::FASTMC_ISA {

constexpr int kLanes = FASTMC_LANES;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using UInts = uint32_t __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));  // Clang ignores this in an alias
static_assert(alignof(UnalignedVec) == 4);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_to_vectors(int64_t count) { return ceil_div(count, kLanes) * kLanes; }
constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

FASTMC_INLINE Vec splat(float x) { return x - Vec{}; }
FASTMC_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
FASTMC_INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }
FASTMC_INLINE void add_to(float* to, Vec x) { store(to, load(to) + x); }

// Repeats the bits of one float in every lane. Unlike `splat`, it does no arithmetic that could change them.
FASTMC_INLINE Vec splat_bits(const float* from) {
  uint32_t bits;
  std::memcpy(&bits, from, sizeof bits);
  return Vec(bits + UInts{});
}

// Stops the compiler from loading `x` again for each instruction that uses it.
FASTMC_INLINE void keep_in_register([[maybe_unused]] Vec& x) {
#if defined(FASTMC_AVX512) || defined(FASTMC_AVX2)
  asm("" : "+v"(x));
#endif
}

FASTMC_INLINE Ints load(const int32_t* from) {
  Ints x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <size_t... lane>
FASTMC_INLINE Ints lane_numbers(std::index_sequence<lane...>) {
  return Ints{int32_t(lane)...};
}

// Returns a mask that is true in the first `count` lanes.
FASTMC_INLINE Ints first_lanes(int64_t count) {
  return lane_numbers(std::make_index_sequence<kLanes>()) < int32_t(count < 0 ? 0 : smaller(count, kLanes));
}

// Loads `count` < kLanes values, and zeros the other lanes. It reads no memory beyond them.
FASTMC_INLINE Vec load(const float* from, int64_t count) {
#if defined(FASTMC_AVX512)
  return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from);
#elif defined(FASTMC_AVX2)
  return _mm256_maskload_ps(from, __m256i(first_lanes(count)));
#else
  Vec x{};
  FASTMC_UNROLL
  for (int i = 0; i < kLanes - 1; ++i) x[i] = i < count ? from[i] : 0;
  return x;
#endif
}

FASTMC_INLINE void store(float* to, Vec x, int64_t count) {
#if defined(FASTMC_AVX512)
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), x);
#elif defined(FASTMC_AVX2)
  _mm256_maskstore_ps(to, __m256i(first_lanes(count)), x);
#else
  FASTMC_UNROLL
  for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) to[i] = x[i];
  }
#endif
}

// A non-temporal store, which bypasses the caches. `to` must be aligned for Vec. Call end_streaming after the last one.
FASTMC_INLINE void stream(float* to, Vec x) {
#if defined(FASTMC_AVX512)
  _mm512_stream_ps(to, x);
#elif defined(FASTMC_AVX2)
  _mm256_stream_ps(to, x);
#else
  store(to, x);
#endif
}

FASTMC_INLINE void end_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

// Like the x86 instructions, max and min return `b` if either operand is NaN.
FASTMC_INLINE Vec max(Vec a, Vec b) {
#if defined(FASTMC_AVX512)
  return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(FASTMC_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

FASTMC_INLINE Vec min(Vec a, Vec b) {
#if defined(FASTMC_AVX512)
  return _mm512_maskz_min_ps(0xFFFF, a, b);
#elif defined(FASTMC_AVX2)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

FASTMC_INLINE Vec abs(Vec x) { return Vec(UInts(x) & 0x7FFFFFFFu); }

// Cuts `a` and `b` into groups of kGroup lanes, and interleaves their even groups, or their odd ones. With groups of
// one lane, the even result is a0 b0 a2 b2 ... and the odd result is a1 b1 a3 b3 ...
template <int kGroup, bool kOdd, size_t... lane>
FASTMC_INLINE Vec interleave(Vec a, Vec b, std::index_sequence<lane...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, ((lane & kGroup ? lane - kGroup + kLanes : lane) + kOdd * kGroup)...);
#else
  return __builtin_shuffle(a, b, Ints{int32_t((lane & kGroup ? lane - kGroup + kLanes : lane) + kOdd * kGroup)...});
#endif
}

template <int kGroup, bool kOdd>
FASTMC_INLINE Vec interleave(Vec a, Vec b) {
  return interleave<kGroup, kOdd>(a, b, std::make_index_sequence<kLanes>());
}

// Transposes a kLanes by kLanes block in registers.
template <int kGroup = kLanes / 2>
FASTMC_INLINE void transpose(Vec (&square)[kLanes]) {
  FASTMC_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kGroup) continue;
    const Vec a = square[i], b = square[i + kGroup];
    square[i] = interleave<kGroup, false>(a, b);
    square[i + kGroup] = interleave<kGroup, true>(a, b);
  }
  if constexpr (kGroup > 1) transpose<kGroup / 2>(square);
}

// Lane i of the result is the sum of all lanes of square[i], which is overwritten.
template <int kGroup = kLanes / 2>
FASTMC_INLINE Vec row_sums(Vec (&square)[kLanes]) {
  FASTMC_UNROLL
  for (int i = 0; i < kGroup; ++i) {
    square[i] = interleave<kGroup, false>(square[i], square[i + kGroup]) +
                interleave<kGroup, true>(square[i], square[i + kGroup]);
  }
  if constexpr (kGroup > 1) return row_sums<kGroup / 2>(square);
  return square[0];
}

// reduce_sum and reduce_max combine all the lanes of one vector.
template <int kGroup = kLanes / 2>
FASTMC_INLINE float reduce_sum(Vec x) {
  x += interleave<kGroup, true>(x, x);
  if constexpr (kGroup > 1) return reduce_sum<kGroup / 2>(x);
  return x[0];
}

template <int kGroup = kLanes / 2>
FASTMC_INLINE float reduce_max(Vec x) {
  x = max(x, interleave<kGroup, true>(x, x));
  if constexpr (kGroup > 1) return reduce_max<kGroup / 2>(x);
  return x[0];
}

// Returns the sum of term(i) for i = 0, step, 2 * step, ... below `count`. It adds in three levels (16 terms, then 16
// of those sums, then the rest), so that small terms are not rounded away against a large total.
template <class Term>
FASTMC_INLINE Vec cascade_sum(int64_t count, int64_t step, Term term) {
  constexpr int64_t kTermsPerLevel = 16;
  Vec total{};
  for (int64_t i = 0; i < count;) {
    Vec middle_sum{};
    for (const int64_t middle_end = smaller(i + kTermsPerLevel * kTermsPerLevel * step, count); i < middle_end;) {
      Vec inner_sum{};
      for (const int64_t inner_end = smaller(i + kTermsPerLevel * step, count); i < inner_end; i += step) {
        inner_sum += term(i);
      }
      middle_sum += inner_sum;
    }
    total += middle_sum;
  }
  return total;
}

// Returns the sum of `count` floats. The row must be readable up to a whole vector; the extra lanes are ignored.
FASTMC_INLINE float sum_row(const float* row, int64_t count) {
  return reduce_sum(
      cascade_sum(count, kLanes, [=](int64_t i) { return first_lanes(count - i) ? load(row + i) : Vec{}; }));
}

// Returns the dot product of two rows, under the same condition.
FASTMC_INLINE float dot(const float* a, const float* b, int64_t count) {
  Vec sum{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sum += load(a + i) * load(b + i);
  if (i < count) sum += first_lanes(count - i) ? load(a + i) * load(b + i) : Vec{};
  return reduce_sum(sum);
}

}  // namespace fastmc::FASTMC_ISA
