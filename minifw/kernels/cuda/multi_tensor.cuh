// One launch over many dense tensors. Their addresses travel in the kernel's arguments, so nothing
// is uploaded and a graph can replay it. A block takes one CHUNK of one tensor.
#pragma once

template <int N> struct Width {
  static constexpr int value = N;
};

struct Tensors {
  int64 first_block[CAPACITY];  // ascending; unused entries hold the number of blocks
  int64 sizes[CAPACITY];
  void* addresses[LISTS][CAPACITY];

  INLINE int own_tensor() const {
    int tensor = 0;
    for (int step = CAPACITY / 2; step > 0; step /= 2)
      if (first_block[tensor + step] <= blockIdx.x) tensor += step;
    return tensor;
  }

  template <class T> INLINE T* at(int list, int tensor) const {
    return static_cast<T*>(addresses[list][tensor]);
  }

  // Call work(index, Width<N>) over the block's chunk: N is VECTOR, and 1 in the tensor's tail.
  template <class Work> INLINE void for_each_pack(int tensor, Work work) const {
    const int64 start = (blockIdx.x - first_block[tensor]) * CHUNK, size = sizes[tensor];
    EACH(turn, CHUNK / (THREADS * VECTOR)) {
      const int64 index = start + (turn * THREADS + threadIdx.x) * VECTOR;
      if (index + VECTOR <= size) work(index, Width<VECTOR>{});
      else
        for (int64 single = index; single < size; ++single) work(single, Width<1>{});
    }
  }
};
