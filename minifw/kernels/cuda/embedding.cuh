// Adding to a table's row, for the kernels that make a table's gradient.
#pragma once

template <class T, int N> INLINE void add_atomically(T* address, const Pack<T, N>& values) {
#if __CUDA_ARCH__ >= 900
  if constexpr (same<T, float> && N % 4 == 0) {
    EACH(quad, N / 4)
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address + 4 * quad),
                   "f"(values[4 * quad]), "f"(values[4 * quad + 1]), "f"(values[4 * quad + 2]),
                   "f"(values[4 * quad + 3])
                   : "memory");
    return;
  }
#endif
  if constexpr (is_float<T>)
    EACH(i, N) atomicAdd(address + i, values[i]);
}

// `uses` is null, or what count_lookups found. A row that is used once has not been zeroed.
INLINE bool is_used_once(const int32* uses, int64 id) { return uses && uses[id] == 1; }

template <class T, int N> INLINE void add_to_row(T* address, const Pack<T, N>& values, bool alone) {
  if (alone) store(address, values);
  else add_atomically(address, values);
}
