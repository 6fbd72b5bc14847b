// first_above: by bisection, where a row of rising totals first exceeds each of its targets.
struct Args {
  const T *totals, *targets;  // both contiguous
  int64* out;
  int64 count, size, targets_per_row;
};

KERNEL(THREADS) {
  const int64 place = global_thread();
  if (place >= args.count) return;
  const T* row = args.totals + place / args.targets_per_row * args.size;
  const auto target = widen(args.targets[place]);
  int64 low = 0, high = args.size - 1;
  while (low < high) {
    const int64 middle = (low + high) / 2;
    if (widen(row[middle]) <= target) low = middle + 1;
    else high = middle;
  }
  args.out[place] = low;
}
