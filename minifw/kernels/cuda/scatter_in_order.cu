// scatter_in_order: indexed.cu's scatter and scatter-add, with the same bits in every run.
//
// A line is all the values that could meet in one place. It has several owners, who share out the
// table's rows. An owner walks the whole line in order and writes only its own rows, so nothing is
// atomic.
#include "indexed.cuh"

struct Args {
  T* table;
  const T* values;
  Indices indices;
  int64 lines, owners, length;
  Strides<OPERANDS, RANK> to_line;
  Strides<OPERANDS, LINE_RANK> along_line;
};

template <class Element> INLINE void scatter(Element& place, Element value) {
  if constexpr (ADDS) place = place + value;
  else place = value;
}

KERNEL(THREADS) {
  const int64 owner = global_thread() / args.lines;
  if (owner >= args.owners) return;
  Index starts[OPERANDS], offsets[OPERANDS];
  args.to_line.locate(global_thread() % args.lines, starts);
  for (int64 i = 0; i < args.length; ++i) {
    args.along_line.locate(i, offsets);
    EACH(operand, OPERANDS) offsets[operand] += starts[operand];
    const Place place = args.indices.place_at(offsets);
    if (place.is_valid && place.row % Index(args.owners) == owner)
      scatter(args.table[place.offset], args.values[offsets[1]]);
  }
}
