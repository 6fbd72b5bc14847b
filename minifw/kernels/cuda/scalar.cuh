// The scalar functions that elementwise expressions may call, besides the maths library.
#pragma once

template <class T> INLINE T highest() {
  if constexpr (is_float<T>) return __uint_as_float(0x7f800000);
  else if constexpr (T(-1) > 0) return T(-1);
  else return T(~0ull >> (65 - 8 * sizeof(T)));
}
template <class T> INLINE T lowest() {
  if constexpr (is_float<T>) return -highest<T>();
  else return T(-1) > 0 ? T(0) : T(-highest<T>() - 1);
}

// NaN wins, as in PyTorch.
template <class T> INLINE T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <class T> INLINE T minimum(T x, T y) { return x < y || x != x ? x : y; }
#if __CUDA_ARCH__ >= 800
template <> INLINE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
template <> INLINE float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
#endif

template <class T> INLINE T absolute(T x) {
  if constexpr (is_float<T>) return fabs(x);
  else return x < 0 ? -x : x;
}

template <class T> INLINE T conjugate(T x) { return x; }

template <class T> INLINE T invert(T x) {
  if constexpr (same<T, bool>) return !x;
  else return ~x;
}

template <class T> INLINE T trunc_divide(T x, T y) {
  if constexpr (is_float<T>) return trunc(x / y);
  else return y == 0 ? 0 : int64(y) == -1 ? -x : x / y;
}

// These two follow Python: the remainder takes the divisor's sign.
template <class T> INLINE T floor_remainder(T x, T y) {
  T left;
  if constexpr (is_float<T>) left = fmod(x, y);
  else left = y == 0 ? 0 : x - trunc_divide(x, y) * y;
  return left != 0 && (left < 0) != (y < 0) ? left + y : left;
}

template <class T> INLINE T floor_divide(T x, T y) {
  if constexpr (is_float<T>) {
    if (y == 0) return x / y;
    const T left = fmod(x, y);
    return rint((x - left) / y) - (left != 0 && (left < 0) != (y < 0));
  } else {
    const T quotient = trunc_divide(x, y);
    return quotient - (y != 0 && T(quotient * y) != x && (x < 0) != (y < 0));
  }
}

template <class T> INLINE T power(T x, T y) {
  if constexpr (is_float<T>) {
    return pow(x, y);
  } else {
    if (y < 0) return x == 1 || int64(x) == -1 ? (y & 1 ? x : 1) : 0;
    uint64 result = 1;
    for (uint64 square = x, bits = y; bits; bits >>= 1, square *= square)
      if (bits & 1) result *= square;
    return result;
  }
}

// The hardware's approximations are good to about 1e-6, and keep these functions memory-bound.
#ifdef __CUDA_ARCH__
// Results below 1e-38 become zero: keeping them would double the instructions.
INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float fast_exp(float x) { return fast_exp2(x * 1.4426950408889634f); }
INLINE float fast_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
INLINE float fast_exp(float x) { return __expf(x); }
INLINE float fast_inverse(float x) { return 1 / x; }
#endif
INLINE double fast_exp(double x) { return exp(x); }
INLINE float sigmoid(float x) { return fast_inverse(1 + fast_exp(-x)); }
INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

template <class T> INLINE T silu(T x) { return x * sigmoid(x); }
template <class T> INLINE T silu_slope(T x) {
  const T gate = sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

template <class T> INLINE T normal_cdf(T x) {
  return T(0.5) * (1 + erf(x * T(0.7071067811865476)));
}
template <class T> INLINE T gelu(T x) { return x * normal_cdf(x); }
template <class T> INLINE T gelu_slope(T x) {
  return normal_cdf(x) + x * fast_exp(T(-0.5) * x * x) * T(0.3989422804014327);
}

// (1 + tanh(u)) / 2 is sigmoid(2u), so these are twice the usual coefficients.
constexpr double GELU_LINEAR = 2 * 0.7978845608028654, GELU_CUBIC = 0.044715 * GELU_LINEAR;
template <class T> INLINE T gelu_tanh_gate(T x) {
  return sigmoid(x * (T(GELU_LINEAR) + T(GELU_CUBIC) * x * x));
}
template <class T> INLINE T gelu_tanh(T x) { return x * gelu_tanh_gate(x); }
template <class T> INLINE T gelu_tanh_slope(T x) {
  const T gate = gelu_tanh_gate(x);
  return gate * (1 + (1 - gate) * x * (T(GELU_LINEAR) + T(3 * GELU_CUBIC) * x * x));
}
