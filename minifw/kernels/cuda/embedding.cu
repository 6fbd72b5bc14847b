// embedding: rows[t] = table[ids[t]], or, backward, table[ids[t]] += rows[t].
//
// Needs   contiguous tensors, VECTOR dividing the width, and for backward a zeroed table
//
// Backward adds with atomics in float32 or wider, so repeated ids sum in no fixed order.
// A bad id reads zeros and adds nothing.

struct Args {
  Table* table;
  const Id* ids;
  Rows* rows;
  int64 count, width, size, padding;
  IndexCheck check;
};

template <class T, int N> INLINE void add_atomically(T* address, const Pack<T, N>& values) {
#if __CUDA_ARCH__ >= 900
  if constexpr (same<T, float> && N == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(values[0]),
                 "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
    return;
  }
#endif
  if constexpr (BACKWARD)
    EACH(i, N) atomicAdd(address + i, values[i]);
}

KERNEL(THREADS) {
  const int64 first = global_thread() * VECTOR;
  if (first >= args.count) return;
  const Index token = Index(first) / Index(args.width);
  const int64 id = args.ids[token];
  const bool valid = args.check.passes(id, args.size);
  Table* place = args.table + (valid ? id : 0) * args.width + (first - token * args.width);
  if (!BACKWARD)
    store(args.rows + first, valid ? load<Table, VECTOR>(place) : Pack<Table, VECTOR>{});
  else if (valid && id != args.padding)
    add_atomically(place, load<Table, VECTOR>(args.rows + first));
}
