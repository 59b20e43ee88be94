// One vector type for every instruction set, on the GCC and Clang vector extensions.
//
// Define FASTMC_LANES to test a width that the processor lacks.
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
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));  // Clang ignores this in an alias
static_assert(alignof(Unaligned) == 4);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t whole_vectors(int64_t count) { return ceil_div(count, kLanes) * kLanes; }
constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

FASTMC_INLINE Vec splat(float x) { return x - Vec{}; }
FASTMC_INLINE Vec load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
FASTMC_INLINE void store(float* to, Vec x) { *reinterpret_cast<Unaligned*>(to) = x; }
FASTMC_INLINE void add_to(float* to, Vec x) { store(to, load(to) + x); }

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

// True in the first `count` lanes.
FASTMC_INLINE Ints first_lanes(int64_t count) {
  return lane_numbers(std::make_index_sequence<kLanes>()) < int32_t(count < 0 ? 0 : smaller(count, kLanes));
}

// The first `count` < kLanes values, and zeros. No memory beyond them is touched.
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

// A store that bypasses the caches, to an address aligned for Vec. End a run of them with end_streaming.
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

// These give `b` if either is NaN.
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

FASTMC_INLINE Vec abs(Vec x) { return Vec(Words(x) & 0x7FFFFFFFu); }

// Cuts `a` and `b` into runs of kRun lanes, and interleaves their even runs or their odd ones.
template <int kRun, bool kOdd, size_t... lane>
FASTMC_INLINE Vec weave(Vec a, Vec b, std::index_sequence<lane...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, ((lane & kRun ? lane - kRun + kLanes : lane) + kOdd * kRun)...);
#else
  return __builtin_shuffle(a, b, Ints{int32_t((lane & kRun ? lane - kRun + kLanes : lane) + kOdd * kRun)...});
#endif
}

template <int kRun, bool kOdd>
FASTMC_INLINE Vec weave(Vec a, Vec b) {
  return weave<kRun, kOdd>(a, b, std::make_index_sequence<kLanes>());
}

template <int kRun = kLanes / 2>
FASTMC_INLINE void transpose(Vec (&square)[kLanes]) {
  FASTMC_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kRun) continue;
    const Vec a = square[i], b = square[i + kRun];
    square[i] = weave<kRun, false>(a, b);
    square[i + kRun] = weave<kRun, true>(a, b);
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(square);
}

// Lane i of the result is the sum of all lanes of square[i], which is overwritten.
template <int kRun = kLanes / 2>
FASTMC_INLINE Vec row_sums(Vec (&square)[kLanes]) {
  FASTMC_UNROLL
  for (int i = 0; i < kRun; ++i) {
    square[i] = weave<kRun, false>(square[i], square[i + kRun]) + weave<kRun, true>(square[i], square[i + kRun]);
  }
  if constexpr (kRun > 1) return row_sums<kRun / 2>(square);
  return square[0];
}

template <int kRun = kLanes / 2>
FASTMC_INLINE float sum_of(Vec x) {
  x += weave<kRun, true>(x, x);
  if constexpr (kRun > 1) return sum_of<kRun / 2>(x);
  return x[0];
}

template <int kRun = kLanes / 2>
FASTMC_INLINE float max_of(Vec x) {
  x = max(x, weave<kRun, true>(x, x));
  if constexpr (kRun > 1) return max_of<kRun / 2>(x);
  return x[0];
}

// The sum of term(i) for i below `count` in steps of `step`. Summing in runs, and runs of runs, keeps
// small terms from being lost against a large total.
template <class Term>
FASTMC_INLINE Vec sum_in_runs(int64_t count, int64_t step, Term term) {
  constexpr int64_t kRun = 16;
  Vec total{};
  for (int64_t i = 0; i < count;) {
    Vec runs{};
    for (const int64_t last = smaller(i + kRun * kRun * step, count); i < last;) {
      Vec run{};
      for (const int64_t end = smaller(i + kRun * step, count); i < end; i += step) run += term(i);
      runs += run;
    }
    total += runs;
  }
  return total;
}

// Of a row that is padded to whole vectors with anything.
FASTMC_INLINE float sum_along(const float* row, int64_t count) {
  return sum_of(sum_in_runs(count, kLanes, [=](int64_t i) { return first_lanes(count - i) ? load(row + i) : Vec{}; }));
}

// Of two rows that are padded to whole vectors with anything.
FASTMC_INLINE float dot(const float* a, const float* b, int64_t count) {
  Vec sum{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sum += load(a + i) * load(b + i);
  if (i < count) sum += first_lanes(count - i) ? load(a + i) * load(b + i) : Vec{};
  return sum_of(sum);
}

}  // namespace fastmc::FASTMC_ISA
