// indexed: gather, scatter and scatter-add along one dimension.
//
// Gather       values[p] = table[p, with index[p] along the dimension]
// Scatter      table[the same place] = values[p], or += with atomics, in no fixed order
//
// All three tensors may have any strides. A bad index reads zero and writes nothing.
#include "strided.cuh"

struct Args {
  T* table;
  const Id* index;
  T* values;
  int64 count, size, step;  // of the table along the indexed dimension
  IndexCheck check;
  Strides<3, RANK> strides;
};

INLINE void atomicAdd(int64* address, int64 value) {
  atomicAdd(reinterpret_cast<uint64*>(address), uint64(value));
}

template <class Element> INLINE void scatter(Element* place, Element value) {
  if constexpr (ADDS) atomicAdd(place, value);
  else *place = value;
}

KERNEL(THREADS) {
  if (global_thread() >= args.count) return;
  Index offsets[3];
  args.strides.locate(global_thread(), offsets);
  const int64 index = args.index[offsets[1]];
  const bool valid = args.check.passes(index, args.size);
  T* place = args.table + offsets[0] + (valid ? index * args.step : 0);
  if (GATHERS) args.values[offsets[2]] = valid ? *place : T{};
  else if (valid) scatter(place, args.values[offsets[2]]);
}
