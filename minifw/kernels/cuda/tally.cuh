// Two running figures for each of N channels, and how to merge them in a fixed order.
//
// With WELFORD they are the mean and the sum of squared deviations from it, so nothing cancels.
// Otherwise they are plain sums.
#pragma once

template <int N> struct Tally {
  Value count, first[N], second[N];

  INLINE Tally<1> only(int i) const { return {count, {first[i]}, {second[i]}}; }

  template <bool WELFORD> INLINE void merge(const Tally& other) {
    if constexpr (WELFORD) {
      const Value share = other.count == 0 ? 0 : other.count / (count + other.count);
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

// Merge the threads that are a multiple of `lanes` apart, into the block's first `lanes` threads.
// `lanes` is a power of two, up to 32.
template <bool WELFORD, int N> INLINE void merge_across_block(Tally<N>& tally, int lanes) {
  for (int flip = 16; flip >= lanes; flip /= 2) {
    Tally<N> other = {};
    if (WELFORD) other.count = __shfl_xor_sync(~0u, tally.count, flip);
    EACH(i, N) {
      other.first[i] = __shfl_xor_sync(~0u, tally.first[i], flip);
      other.second[i] = __shfl_xor_sync(~0u, tally.second[i], flip);
    }
    tally.template merge<WELFORD>(other);
  }
  __shared__ Tally<N> shared[THREADS];
  if (threadIdx.x % 32 < lanes) shared[threadIdx.x] = tally;
  __syncthreads();
  if (threadIdx.x < lanes)
    EACH(warp, THREADS / 32 - 1)
      tally.template merge<WELFORD>(shared[threadIdx.x + 32 * (warp + 1)]);
}
