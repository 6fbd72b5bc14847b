// count_lookups: how many of the ids name each row of a table
//
// Reads   ids (count,)
// Writes  uses (size,), which start as zeros
//
// The padding is not counted, nor is a bad id, which the lookup itself reports.
struct Args {
  const Id* ids;
  int32* uses;
  int64 count, size, padding;
};

KERNEL(THREADS) {
  if (global_thread() >= args.count) return;
  const int64 id = args.ids[global_thread()];
  if (uint64(id) < uint64(args.size) && id != args.padding) atomicAdd(args.uses + id, 1);
}
