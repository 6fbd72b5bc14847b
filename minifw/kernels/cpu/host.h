// What every CPU kernel starts from: maths that vectorises, and the pool.
//
// A kernel's source is this file, then the constants that its launcher chose, then its .cpp file.
// An entry point takes one struct, whose fields are all 8 bytes wide. No size is a constant, so a
// new shape builds nothing. <math.h> is left out: parsing it takes longer than most kernels do.
#pragma once
#include <stdint.h>

#include "portable.h"

#define __expf exp

// From 2.35, glibc has vector versions of the maths library for x86-64.
#if defined(__x86_64__) && !defined(__clang__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 235
#define HAS_VECTOR_VERSION __attribute__((const, simd("notinbranch")))
#else
#define HAS_VECTOR_VERSION
#endif
#define FROM_LIBRARY(name)                                     \
  extern "C" HAS_VECTOR_VERSION float name##f(float) noexcept; \
  extern "C" HAS_VECTOR_VERSION double name(double) noexcept;  \
  INLINE float name(float x) { return name##f(x); }
#define BUILT_IN(name)                                       \
  template <class... T> INLINE float name(float x, T... y) { \
    return __builtin_##name##f(x, y...);                     \
  }                                                          \
  template <class... T> INLINE double name(double x, T... y) { return __builtin_##name(x, y...); }

// clang-format off
FROM_LIBRARY(log) FROM_LIBRARY(log2) FROM_LIBRARY(log10) FROM_LIBRARY(log1p) FROM_LIBRARY(expm1)
FROM_LIBRARY(erf) FROM_LIBRARY(erfc) FROM_LIBRARY(sin) FROM_LIBRARY(cos) FROM_LIBRARY(asin)
FROM_LIBRARY(acos)
BUILT_IN(sqrt) BUILT_IN(fabs) BUILT_IN(floor) BUILT_IN(ceil) BUILT_IN(trunc) BUILT_IN(rint)
BUILT_IN(fmod) BUILT_IN(pow) BUILT_IN(fma) BUILT_IN(copysign) BUILT_IN(atan2)
template <class T> INLINE T rsqrt(T x) { return 1 / sqrt(x); }
// clang-format on
extern "C" HAS_VECTOR_VERSION double tanh(double) noexcept;
extern "C" HAS_VECTOR_VERSION double exp(double) noexcept;

#if defined(__FMA__) || defined(__aarch64__)
INLINE float multiply_add(float x, float y, float z) { return fma(x, y, z); }
#else
INLINE float multiply_add(float x, float y, float z) { return x * y + z; }
#endif

// e^x = 2^n * e^r, with |r| <= ln(2) / 2. The library's is ten times slower on a masked score.
INLINE float exp(float x) {
  constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const uint32 vanishes = -uint32(x < -104), overflows = -uint32(x > 89);  // masks, not branches
  x = __uint_as_float(__float_as_uint(x) & ~(vanishes | overflows) |
                      __float_as_uint(89.f) & overflows);
  const float shifted = multiply_add(x, 1.44269504f, ROUNDER), n = shifted - ROUNDER;
  const float r = multiply_add(n, 2.12194440e-4f, multiply_add(n, -0.693359375f, x));
  constexpr float TAYLOR[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  float series = 1.f / 5040;
  EACH(i, 7) series = multiply_add(series, r, TAYLOR[i]);
  // 2^n comes in two factors, so that it can overflow and underflow as the true result does.
  const int32 whole = __float_as_uint(shifted) - __float_as_uint(ROUNDER), half = whole >> 1;
  series =
      series * __uint_as_float((half + 127u) << 23) * __uint_as_float((whole - half + 127u) << 23);
  return __uint_as_float(__float_as_uint(series) & ~vanishes);
}

// The library's vectorises only with glibc on x86-64. Near 0 the quotient cancels: hence the
// series.
INLINE float tanh(float x) {
  constexpr float TAYLOR[] = {
      21844.f / 6081075, -1382.f / 155925, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1};
  float series = -929569.f / 638512875;
  EACH(i, 7) series = multiply_add(series, x * x, TAYLOR[i]);
  const float size = fabs(x), near = size * series, far = 1 - 2 / (exp(2 * size) + 1);
  return copysign(size < 0.5f ? near : far, x);
}

#include "scalar.cuh"

// A loop whose turns do not depend on one another.
#ifdef __clang__
#define ACROSS(i, count) \
  _Pragma("clang loop vectorize(assume_safety)") for (int64 i = 0; i < (count); ++i)
#else
#define ACROSS(i, count) _Pragma("GCC ivdep") for (int64 i = 0, end_ = (count); i < end_; ++i)
#endif

INLINE int64 least(int64 x, int64 y) { return x < y ? x : y; }
INLINE int64 ceil_div(int64 count, int64 size) { return (count + size - 1) / size; }

using Task = void (*)(const void* context, int64 task, int thread);
__attribute__((visibility("default"))) void (*pool)(int64 tasks, Task,
                                                    const void* context);  // set by the loader

// work(task, thread) for each task. Any thread may take any task, so no result may depend on which.
template <class Work> void in_parallel(int64 tasks, const Work& work) {
  pool(
      tasks, [](const void* work, int64 task, int thread) { (*(const Work*)work)(task, thread); },
      &work);
}
