// scatter_in_order: indexed.cu's scatter and scatter-add, with the same bits in every run.
//
// Each line along the indexed dimension has several owners, who share out the table's places. An
// owner walks the whole line in order and writes only its own places, so nothing is atomic.
#include "strided.cuh"

struct Args {
  T* table;
  const Id* index;
  const T* values;
  int64 lines, owners, length, size;
  int64 steps[3];  // of the three tensors along the indexed dimension
  IndexCheck check;
  Strides<3, RANK> strides;  // from a line to where it starts
};

template <class Element> INLINE void scatter(Element& place, Element value) {
  if constexpr (ADDS) place = place + value;
  else place = value;
}

KERNEL(THREADS) {
  const int64 owner = global_thread() / args.lines;
  if (owner >= args.owners) return;
  Index starts[3];
  args.strides.locate(global_thread() % args.lines, starts);
  for (int64 i = 0; i < args.length; ++i) {
    const int64 index = args.index[starts[1] + i * args.steps[1]];
    if (args.check.passes(index, args.size) && Index(index) % Index(args.owners) == owner)
      scatter(args.table[starts[0] + index * args.steps[0]],
              args.values[starts[2] + i * args.steps[2]]);
  }
}
