// For kernels in which ROW_THREADS threads, from one to several warps, share a row.
#pragma once

constexpr int ROWS_PER_BLOCK = THREADS / ROW_THREADS;

INLINE int row_lane() { return threadIdx.x % ROW_THREADS; }
INLINE int row_in_block() { return threadIdx.x / ROW_THREADS; }
INLINE int64 own_row() { return own_block() * ROWS_PER_BLOCK + row_in_block(); }

// The row's threads prefetch it between them.
template <class T> INLINE void prefetch_row(const T* start, int width) {
  constexpr int LINE = 128 / sizeof(T);
  for (int column = row_lane() * LINE; column < width; column += ROW_THREADS * LINE)
    prefetch(start + column);
}

// Combine a value across the row's threads, in a fixed order. Every thread of the block must call.
template <class T, class Combine> INLINE T across_row(T value, Combine combine) {
  EACH(step, 5) {
    if (16 >> step < ROW_THREADS) value = combine(value, __shfl_xor_sync(~0u, value, 16 >> step));
  }
  if constexpr (ROW_THREADS > 32) {
    constexpr int WARPS = ROW_THREADS / 32;
    __shared__ T by_warp[THREADS / 32];
    __syncthreads();  // the previous call's readers must be done
    if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = by_warp[row_in_block() * WARPS];
    EACH(warp, WARPS - 1) value = combine(value, by_warp[row_in_block() * WARPS + warp + 1]);
  }
  return value;
}

template <class T> INLINE T row_sum(T value) {
  return across_row(value, [](T x, T y) { return x + y; });
}

// Add up, column by column, what the block's rows hold, and write one row of partial sums.
template <class T, int N>
INLINE void store_column_sums(T* address, Pack<T, N> sums, bool in_range) {
  __shared__ Pack<T, N> shared[THREADS];
  __syncthreads();
  shared[threadIdx.x] = sums;
  __syncthreads();
  if (row_in_block() > 0 || !in_range) return;
  EACH(row, ROWS_PER_BLOCK - 1)
    EACH(i, N) sums[i] += shared[(row + 1) * ROW_THREADS + threadIdx.x][i];
  store(address, sums);
}
template <class T, int N> INLINE void store_column_sums(Absent*, Pack<T, N>, bool) {}
