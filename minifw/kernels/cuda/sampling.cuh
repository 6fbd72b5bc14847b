// What the samplers share.
#pragma once
#include "philox.cuh"

// In (0, 1), and with every bit used near 0.
template <class T, int WIDTH> INLINE T open_fraction(uint64 bits) {
  constexpr T HALF_STEP = T(0.25) / T(1ull << (WIDTH - 1));
  constexpr T LARGEST = 1 - T(1) / T(1ull << (same<T, double> ? 53 : 24));
  const T fraction = (WIDTH == 64 ? T(bits) : T(uint32(bits))) * (2 * HALF_STEP) + HALF_STEP;
  return fraction < LARGEST ? fraction : LARGEST;
}

// The hardware's sine and cosine are good to 5e-7 between -pi and pi.
INLINE float sine_of_turns(float x) { return -__sinf(6.2831853f * (x - 0.5f)); }
INLINE float cosine_of_turns(float x) { return -__cosf(6.2831853f * (x - 0.5f)); }
INLINE double sine_of_turns(double x) { return sinpi(2 * x); }
INLINE double cosine_of_turns(double x) { return cospi(2 * x); }

// Report an invalid parameter by its position.
INLINE void blame(const IndexCheck& check, int64 place) { check.passes(place, 0); }
