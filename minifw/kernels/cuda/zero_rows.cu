// zero_rows: clears a table's gradient, but for the rows that a single lookup will write whole
//
// Reads   uses (size,), from count_lookups
// Writes  table (size, width), with a warp to a row
// Needs   a contiguous table, and VECTOR dividing the width
struct Args {
  const int32* uses;
  Table* table;
  int64 size, width;
};

KERNEL(THREADS) {
  const int64 row = global_thread() / 32;
  if (row >= args.size || args.uses[row] == 1) return;
  for (int64 column = threadIdx.x % 32 * VECTOR; column < args.width; column += 32 * VECTOR)
    store(args.table + row * args.width + column, Pack<Table, VECTOR>{});
}
