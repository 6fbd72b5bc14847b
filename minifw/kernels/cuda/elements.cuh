// Element types and conversions. The CPU's kernels include this too, with scalar.cuh and
// philox.cuh, so these three use nothing of CUDA's that cpu/host.h does not supply.
#pragma once

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using float32 = float;
using float64 = double;
struct float16 {
  uint16 bits;
};
struct bfloat16 {
  uint16 bits;
};
struct Absent {};  // the type of an optional operand that is not there

#define INLINE __device__ __forceinline__

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool present = !same<T, Absent>;
template <class T> constexpr bool is_float = same<T, float> || same<T, double>;
template <class T> constexpr bool is_complex = false;  // see complex.cuh

// The type that arithmetic is done in: halves become float.
template <class T> INLINE T widen(T x) { return x; }
INLINE float widen(bfloat16 x) { return __uint_as_float(uint32(x.bits) << 16); }

#ifdef __CUDA_ARCH__
INLINE float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
INLINE float16 to_float16(float x) {
  float16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
  return half;
}
#else
INLINE float widen(float16 x) { return __builtin_bit_cast(_Float16, x); }
INLINE float16 to_float16(float x) { return __builtin_bit_cast(float16, _Float16(x)); }
#endif

INLINE bfloat16 to_bfloat16(float x) {  // to nearest, ties to even
  const uint32 bits = __float_as_uint(x);
  return {uint16(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// Two floats as two halves in one word: from Ampere on, a single instruction.
template <class Half> INLINE uint32 pack_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32 pair;
  if constexpr (same<Half, bfloat16>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  if constexpr (same<Half, bfloat16>)
    return to_bfloat16(low).bits | uint32(to_bfloat16(high).bits) << 16;
  else return to_float16(low).bits | uint32(to_float16(high).bits) << 16;
#endif
}

template <class T> constexpr bool is_half = same<T, float16> || same<T, bfloat16>;

template <class To, class From> INLINE To convert(From x) {
  if constexpr (same<To, From>) return x;
  else if constexpr (is_half<To>) return {uint16(pack_pair<To>(widen(x), 0))};
  else if constexpr (is_float<To> || is_complex<To> || same<To, bool>) return To(widen(x));
  else return To(int64(widen(x)));  // narrow integers wrap, from floats too
}

// N elements that move as one access, or as few as their size allows.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
  INLINE T& operator[](int i) { return at[i]; }
  INLINE const T& operator[](int i) const { return at[i]; }
};

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
