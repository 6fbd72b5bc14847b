// Wide memory accesses and index checks, for every kernel.
//
// A kernel's source is this file, then the constants that its launcher chose (CAPITALS for values,
// CamelCase for types), then its .cu file. It takes one struct, whose fields are all 8 bytes wide.
// No CUDA header is included: NVRTC then compiles a kernel several times faster.
#pragma once

#include "elements.cuh"

// From Hopper on, a kernel in a graph is launched as those before it end, and waits here for them.
INLINE void take_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#define KERNEL(...)                                         \
  INLINE void kernel_body(const Args& args);                \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) \
      KERNEL_NAME(const __grid_constant__ Args args) {      \
    take_turn();                                            \
    kernel_body(args);                                      \
  }                                                         \
  INLINE void kernel_body(const Args& args)

union Word {  // an operand of a formula
  void* pointer;
  float64 real;
  int64 integer;
};

// N elements from an address aligned for them. An absent operand reads as `otherwise`.
template <class Value, int N, class T>
INLINE Pack<Value, N> load(const T* address, Value otherwise = {}) {
  Pack<Value, N> values;
  if constexpr (present<T>) {
    const auto stored = *reinterpret_cast<const Pack<T, N>*>(address);
    EACH(i, N) values[i] = convert<Value>(stored[i]);
  } else {
    EACH(i, N) values[i] = otherwise;
  }
  return values;
}

template <class T, class Value, int N> INLINE void store(T* address, const Pack<Value, N>& values) {
  if constexpr (is_half<T> && same<Value, float> && N > 1) {
    Pack<uint32, N / 2> pairs;
    EACH(i, N / 2) pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Pack<uint32, N / 2>*>(address) = pairs;
  } else if constexpr (present<T>) {
    Pack<T, N> stored;
    EACH(i, N) stored[i] = convert<T>(values[i]);
    *reinterpret_cast<Pack<T, N>*>(address) = stored;
  }
}

// Have the L2 cache fetch a line. A kernel with few threads hides memory's latency this way.
template <class T> INLINE void prefetch(const T* address) {
#ifdef __CUDA_ARCH__
  if constexpr (present<T>) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Blocks take their work from the end. The product before them has just written that part, which
// is still in the cache, and the product after them starts where they finish.
INLINE int64 own_block() { return gridDim.x - 1 - blockIdx.x; }
INLINE int64 global_thread() { return own_block() * blockDim.x + threadIdx.x; }

// A bad index sets a flag, which the next synchronisation raises as an IndexError.
struct IndexCheck {
  int64* flag;  // the caller's code, the index, the size
  int64 caller;

  INLINE bool passes(int64 index, int64 size) const {
    if (uint64(index) < uint64(size)) return true;
    if (atomicCAS(reinterpret_cast<uint64*>(flag), 0, uint64(caller)) == 0) {
      flag[1] = index;
      flag[2] = size;
    }
    return false;
  }
};
