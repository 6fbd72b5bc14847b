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

template <class T> INLINE T trunc_remainder(T x, T y) {
  if constexpr (is_float<T>) return fmod(x, y);
  else return y == 0 ? 0 : x - trunc_divide(x, y) * y;
}

// These two follow Python: the remainder takes the divisor's sign.
template <class T> INLINE T floor_remainder(T x, T y) {
  const T left = trunc_remainder(x, y);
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

// A count that is negative, or too large for the type, shifts every bit out.
template <class T> INLINE T shift_left(T x, T y) {
  return uint64(y) < 8 * sizeof(T) ? uint64(x) << y : 0;
}
template <class T> INLINE T shift_right(T x, T y) {
  return int64(x) >> (uint64(y) < 8 * sizeof(T) ? y : 63);
}

// Equal infinities have no difference.
template <class T> INLINE T logaddexp(T x, T y) {
  return maximum(x, y) + log1p(exp(x == y ? T(0) : -fabs(x - y)));
}

#ifndef __CUDA_ARCH__
// CUDA has these, and C's library does not. Each takes three Newton steps from a close guess.
constexpr double HALF_ROOT_PI = 0.886226925452758;
template <class T> INLINE T erfinv_near_zero(T x) {
  T y = HALF_ROOT_PI * x * (1 + 0.2618 * x * x);
  EACH(step, 3) y -= (erf(y) - x) * HALF_ROOT_PI * exp(y * y);
  return y;
}

// The steps are on log(erfc), which does not underflow. The guess is Winitzki's.
template <class T> INLINE T erfcinv_of_tail(T x) {
  if (x == 0) return highest<T>();
  const T log_x = log(x), w = log_x + log(2 - x), middle = 4.3307 + w / 2;
  T y = sqrt(sqrt(middle * middle - w / 0.147) - middle);
  EACH(step, 3) {
    const T r = 0.5 / (y * y);
    const T series = (1 - r * (1 - 3 * r * (1 - 5 * r))) / (2 * HALF_ROOT_PI * y);
    const T scaled = y < 26 ? erfc(y) * exp(y * y) : series;
    y += (log(scaled) - y * y - log_x) * scaled * HALF_ROOT_PI;
  }
  return y;
}

template <class T> INLINE T erfinv(T x) {
  const double wide = x;
  return fabs(x) < 0.5 ? erfinv_near_zero(wide) : copysign(erfcinv_of_tail(1 - fabs(wide)), wide);
}
template <class T> INLINE T erfcinv(T x) {
  return x < 0.5 ? erfcinv_of_tail(double(x)) : erfinv(1 - double(x));
}
#endif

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
