// What CUDA gives a kernel for free, for g++. A block's threads are fibers that run one at a time,
// each until its next barrier or shuffle.
#define _GLIBCXX_BITS_SPECFUN_H  // leaves out std::beta and its kin: a third of each build
#include <math.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static

struct Dim {
  unsigned x, y;
};

// Defined in scheduler.cpp, which is loaded first.
extern "C" {
extern Dim threadIdx, blockIdx, blockDim, gridDim;
extern char shared_memory[];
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

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  unsigned votes = unsigned(vote) << threadIdx.x % 32;
  for (int flip = 16; flip; flip /= 2) votes |= __shfl_xor_sync(mask, votes, flip);
  return votes;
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
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
#define __umul64hi(x, y) (unsigned long long)((unsigned __int128)(x) * (y) >> 64)
#define __fmul_rn(x, y) ((x) * (y))
#define __dmul_rn(x, y) ((x) * (y))
#define __fdividef(x, y) ((x) / (y))
#define __popc __builtin_popcount
#define __sinf sinf
#define __cosf cosf
#define __expf expf
#define __logf logf
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
#define sinpi(x) decltype(x)(sin(M_PI * (x)))
#define cospi(x) decltype(x)(cos(M_PI * (x)))

// Stand-ins for tensor_core.cuh. Warps run one at a time, so one static table can serve them all.
#define fast_exp2 exp2f
inline void* dynamic_shared() { return shared_memory; }
inline void wait_for_copies() {}
inline void copy_async(void* target, const void* source, bool valid) {
  struct alignas(16) Chunk {
    char bytes[16];
  };
  *static_cast<Chunk*>(target) = valid ? *static_cast<const Chunk*>(source) : Chunk{};
}

template <bool TRANSPOSED> void load_tiles(unsigned (&tiles)[4], const void* row) {
  struct alignas(16) Row {
    unsigned short at[8];
  };
  static Row rows[32];
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  rows[lane] = *static_cast<const Row*>(row);
  exchange_in_warp(0, 0);
  for (int i = 0; i < 4; ++i) {
    const Row* tile = rows + 8 * i;
    tiles[i] = TRANSPOSED ? tile[2 * t].at[g] | tile[2 * t + 1].at[g] << 16
                          : tile[g].at[2 * t] | tile[g].at[2 * t + 1] << 16;
  }
  exchange_in_warp(0, 0);
}

template <class Half>
void multiply_add(float (&sum)[4], const unsigned (&a)[4], unsigned b_top, unsigned b_bottom) {
  static float left[16][16], right[16][8];
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int e = 0; e < 2; ++e) {
    const auto value = [e](unsigned pair) { return widen(Half{(unsigned short)(pair >> 16 * e)}); };
    for (int i = 0; i < 4; ++i) left[g + i % 2 * 8][2 * t + e + i / 2 * 8] = value(a[i]);
    right[2 * t + e][g] = value(b_top);
    right[2 * t + e + 8][g] = value(b_bottom);
  }
  exchange_in_warp(0, 0);
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) sum[i] += left[g + i / 2 * 8][k] * right[k][2 * t + i % 2];
  exchange_in_warp(0, 0);
}
