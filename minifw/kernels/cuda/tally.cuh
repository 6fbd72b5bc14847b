// Two running figures for each of N channels, and how to merge them in a fixed order.
//
// With WELFORD they are the mean and the sum of squared deviations from it, so nothing cancels.
// Otherwise they are plain sums.
#pragma once

// A true division branches, which keeps later loads from being issued before it.
INLINE float quick_quotient(float x, float y) { return __fdividef(x, y); }
INLINE double quick_quotient(double x, double y) { return x / y; }

template <int N> struct Tally {
  Value count, first[N], second[N];

  INLINE Tally<1> only(int i) const { return {count, {first[i]}, {second[i]}}; }

  template <bool WELFORD> INLINE void merge(const Tally& other) {
    if constexpr (WELFORD) {
      const Value share = count == 0 ? 1 : quick_quotient(other.count, count + other.count);
      EACH(i, N) {
        const Value gap = other.first[i] - first[i];
        first[i] += gap * share;
        second[i] += other.second[i] + gap * (count * share) * gap;
      }
      count += other.count;
    } else {
      EACH(i, N) first[i] += other.first[i], second[i] += other.second[i];
    }
  }
};

// Of one channel's values. Measured from one of them, equal values have exactly that mean.
template <bool WELFORD, int N> INLINE Tally<1> tally_of(const Pack<Value, N>& values) {
  Value first = 0, second = 0;
  EACH(i, N) first += WELFORD ? values[i] - values[0] : values[i];
  if (WELFORD) first = values[0] + first / N;
  EACH(i, N) {
    const Value gap = WELFORD ? values[i] - first : values[i];
    second += gap * gap;
  }
  return {N, {first}, {second}};
}

template <class T> INLINE void store_one(T* address, Value value) {
  store(address, Pack<Value, 1>{value});
}

// Merge the threads that are a multiple of `lanes` apart, a power of two up to 32.
template <bool WELFORD, int N> INLINE void merge_across_warp(Tally<N>& tally, int lanes) {
  for (int flip = 16; flip >= lanes; flip /= 2) {
    Tally<N> other = {};
    if (WELFORD) other.count = __shfl_xor_sync(~0u, tally.count, flip);
    EACH(i, N) {
      other.first[i] = __shfl_xor_sync(~0u, tally.first[i], flip);
      other.second[i] = __shfl_xor_sync(~0u, tally.second[i], flip);
    }
    tally.template merge<WELFORD>(other);
  }
}

// The same, into the block's first `lanes` threads.
template <bool WELFORD, int N> INLINE void merge_across_block(Tally<N>& tally, int lanes) {
  merge_across_warp<WELFORD>(tally, lanes);
  __shared__ Tally<N> shared[THREADS];
  if (threadIdx.x % 32 < lanes) shared[threadIdx.x] = tally;
  __syncthreads();
  if (threadIdx.x < lanes)
    EACH(warp, THREADS / 32 - 1)
      tally.template merge<WELFORD>(shared[threadIdx.x + 32 * (warp + 1)]);
}
