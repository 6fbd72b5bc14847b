// What the samplers share.
#pragma once
#include "philox.cuh"

template <class T, int WIDTH> INLINE T as_number(uint64 bits) {
  return WIDTH == 64 ? T(bits) : T(uint32(bits));
}

// In (0, 1), and with every bit used near 0.
template <class T, int WIDTH> INLINE T open_fraction(uint64 bits) {
  constexpr T HALF_STEP = T(0.25) / T(1ull << (WIDTH - 1));
  constexpr T LARGEST = 1 - T(1) / T(1ull << (same<T, double> ? 53 : 24));
  const T fraction = as_number<T, WIDTH>(bits) * (2 * HALF_STEP) + HALF_STEP;
  return fmin(fraction, LARGEST);
}

// The hardware's sine and cosine are good to 5e-7 between -pi and pi.
INLINE float sine_of_turns(float x) { return -__sinf(6.2831853f * (x - 0.5f)); }
INLINE float cosine_of_turns(float x) { return -__cosf(6.2831853f * (x - 0.5f)); }
INLINE double sine_of_turns(double x) { return sinpi(2 * x); }
INLINE double cosine_of_turns(double x) { return cospi(2 * x); }

// Neither sees a subnormal number, and to allow for one would take three more instructions.
#ifdef __CUDA_ARCH__
INLINE float quick_log(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x * 0.69314718f;
}
INLINE float quick_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
INLINE float quick_log(float x) { return log(x); }
INLINE float quick_root(float x) { return sqrt(x); }
#endif
INLINE double quick_root(double x) { return sqrt(x); }

// -log(x) for x in (0, 1], whose `rest` is 1 - x. The hardware's logarithm is off by up to 2e-7,
// which near 1 is too large a part of the result, so a series takes over there.
INLINE float minus_log(float x, float rest) {
  const float series = rest * (1 + rest * (0.5f + rest * (1.f / 3 + rest * 0.25f)));
  return rest < 1.f / 32 ? series : -quick_log(x);
}
INLINE double minus_log(double x, double rest) { return x < 0.5 ? -log(x) : -log1p(-rest); }
template <class T> INLINE T minus_log(T x) { return minus_log(x, 1 - x); }

// Report an invalid parameter by its position.
INLINE void blame(const IndexCheck& check, int64 place) { check.passes(place, 0); }
