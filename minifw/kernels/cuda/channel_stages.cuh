// Two passes over a PLANAR tensor in one launch, where the second needs each channel's tally from
// the first. The second trails the first by a few channels, and so reads from the L2 cache.
//
// Blocks are numbered in the order that they start. Each waits only for the first pass of earlier
// ones, which waits for nothing, so no order of scheduling can hang it.
#pragma once
#include "channels.cuh"

// A float32 tally for other blocks. Each word holds the count too, which tells that it has been
// written: a flag beside it would need fences, and the cache would lose the data meanwhile.
struct Posted {
  volatile uint64 first, second;

  INLINE void post(const Tally<1>& tally) {
    const uint64 count = uint64(__float_as_uint(tally.count)) << 32;
    first = count | __float_as_uint(tally.first[0]);
    second = count | __float_as_uint(tally.second[0]);
  }

  // Whether it is there yet.
  INLINE bool read(Tally<1>& tally) const {
    const uint64 one = first, other = second;
    tally = {__uint_as_float(one >> 32), {__uint_as_float(one)}, {__uint_as_float(other)}};
    return one && other;
  }
};

struct Stages {
  Posted* posted;  // (channels, parts), zero at first
  int32* started;  // likewise
  int64 parts;
  int64 lag;  // in blocks, and at least `parts`

  // first(part) gives a thread's tally, and second(part, total) uses the channel's.
  template <bool WELFORD, class First, class Second>
  INLINE void run(const Channels& shape, First first, Second second) const {
    __shared__ int32 number;
    __shared__ Tally<1> total;
    if (threadIdx.x == 0) number = atomicAdd(started, 1);
    __syncthreads();
    if (number < shape.channels * parts) {
      Tally<1> tally = first(part_of(shape, number));
      merge_across_block<WELFORD>(tally, 1);
      if (!WELFORD) tally.count = 1;
      if (threadIdx.x == 0) posted[number].post(tally);
    }
    if (number < lag) return;

    const Part part = part_of(shape, number - lag);
    if (threadIdx.x >= THREADS - 32) {  // the first warp is still merging
      const Tally<1> tally = await<WELFORD>(posted + part.tile * parts);
      if (threadIdx.x % 32 == 0) total = tally;
    }
    __syncthreads();
    second(part, total);
  }

  // By one warp. Every block of a channel merges in this order, and so finds the same bits.
  template <bool WELFORD> INLINE Tally<1> await(const Posted* channel) const {
    constexpr int TOGETHER = 2;  // reads in flight
    Tally<1> tally = {};
    for (int i = threadIdx.x % 32; i < parts; i += 32 * TOGETHER) {
      Tally<1> found[TOGETHER];
      for (bool are_there = false; !are_there;) {
        are_there = true;
        EACH(k, TOGETHER) are_there &= channel[i + 32 * k < parts ? i + 32 * k : i].read(found[k]);
      }
      EACH(k, TOGETHER)
        if (i + 32 * k < parts) tally.merge<WELFORD>(found[k]);
    }
    merge_across_warp<WELFORD>(tally, 1);
    return tally;
  }

  INLINE Part part_of(const Channels& shape, int32 number) const {
    return {shape, Index(number / int32(parts)), Index(number % int32(parts)), Index(parts)};
  }
};

// With LAST, the launch needs these bytes no more, so they leave the L2 cache first.
template <bool LAST, class T> INLINE Values load_last(const T* address) {
#ifdef __CUDA_ARCH__
  if constexpr (LAST && present<T> && sizeof(T) * VECTOR == 16) {
    const uint4 bits = __ldcs(reinterpret_cast<const uint4*>(address));
    Pack<T, VECTOR> stored;
    memcpy(&stored, &bits, 16);
    return load<Value, VECTOR>(&stored[0]);
  }
#endif
  return load<Value, VECTOR>(address);
}

template <bool LAST, class T> INLINE void store_last(T* address, const Values& values) {
#ifdef __CUDA_ARCH__
  if constexpr (LAST && present<T> && sizeof(T) * VECTOR == 16) {
    Pack<T, VECTOR> stored;
    store(&stored[0], values);
    uint4 bits;
    memcpy(&bits, &stored, 16);
    return __stcs(reinterpret_cast<uint4*>(address), bits);
  }
#endif
  store(address, values);
}
