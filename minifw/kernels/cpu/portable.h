// The little of CUDA that the shared headers use, and the form of an entry point.
#pragma once

#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define _Float16 short  // many compilers lack the type, so the planners decline float16
#include "elements.cuh"
#undef EACH
#define EACH(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); ++i)

#define EXPORT extern "C" __attribute__((visibility("default")))
#define ENTRY(name, Args) EXPORT void name(const Args& args)
