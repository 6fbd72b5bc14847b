// What CUDA gives a kernel for free, for g++. A block's threads are fibers that run one at a time,
// each until its next barrier or shuffle.
#include <math.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static

struct Dim { unsigned x, y; };

// Defined in scheduler.cpp, which is loaded first.
extern "C" {
extern Dim threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
unsigned long long exchange_in_warp(unsigned long long value, int lane);
}

template <class T> T __shfl_sync(unsigned, T value, int lane) {
  unsigned long long word = 0;
  __builtin_memcpy(&word, &value, sizeof(T));
  word = exchange_in_warp(word, lane);
  __builtin_memcpy(&value, &word, sizeof(T));
  return value;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ flip);
}

template <class T> T atomicAdd(T* address, T value) {
  const T old = *address;
  *address += value;
  return old;
}
inline unsigned long long atomicCAS(unsigned long long* address, unsigned long long expected,
                                    unsigned long long value) {
  const auto old = *address;
  if (old == expected) *address = value;
  return old;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
#define __expf expf
inline float __fdividef(float x, float y) { return x / y; }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
#define sinpi(x) decltype(x)(sin(M_PI * (x)))
#define cospi(x) decltype(x)(cos(M_PI * (x)))
