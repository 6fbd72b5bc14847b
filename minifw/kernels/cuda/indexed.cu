// indexed: read or write a table at the places that index tensors name.
//
// Gather       values[p] = table[p, with indices[p] along their dimensions]
// Scatter      table[the same place] = values[p], or += with atomics, in no fixed order
//
// A thread moves VECTOR neighbours that share their indices. A bad index reads zero and writes
// nothing.
#include "indexed.cuh"

struct Args {
  T *table, *values;
  Indices indices;
  int64 count;
  Strides<OPERANDS, RANK> strides;
};

using Moved = Pack<T, VECTOR>;

INLINE void atomicAdd(int64* address, int64 value) {
  atomicAdd(reinterpret_cast<uint64*>(address), uint64(value));
}

template <class Element> INLINE void scatter(Element* place, const Element* values) {
  if constexpr (ADDS) atomicAdd(place, *values);
  else *reinterpret_cast<Moved*>(place) = *reinterpret_cast<const Moved*>(values);
}

KERNEL(THREADS) {
  if (global_thread() >= args.count) return;
  Index offsets[OPERANDS];
  args.strides.locate(global_thread(), offsets);
  const Place place = args.indices.place_at(offsets);
  T *stored = args.table + place.offset, *values = args.values + offsets[1];
  if (GATHERS)
    *reinterpret_cast<Moved*>(values) = place.is_valid ? *reinterpret_cast<Moved*>(stored) : Moved{};
  else if (place.is_valid) scatter(stored, values);
}
