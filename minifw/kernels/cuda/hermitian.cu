// hermitian: a copy of half a spectrum, made fit for cuFFT's inverse real transform.
//
// Reads   source (rows, bins), contiguous: bins 0 to n / 2
// Writes  target, the same but with no imaginary part in bin 0 and, if n is even, in the last
//
// A real signal has none there. cuFFT's result is undefined if they do, where NumPy ignores them.

struct Args {
  const T* source;
  T* target;
  int64 count, bins, n;
};

KERNEL(THREADS) {
  const int64 i = global_thread(), bin = i % args.bins;
  if (i >= args.count) return;
  T value = load<T, 1>(args.source + i)[0];
  if (bin == 0 || 2 * bin == args.n) value.im = 0;
  store(args.target + i, Pack<T, 1>{value});
}
