// arange: out[i] = start + i * step, computed in 64 bits. `out` is contiguous.

struct Args {
  Number start, step;
  Out* out;
  int64 count;
};

KERNEL(THREADS) {
  const int64 i = global_thread();
  if (i < args.count) args.out[i] = convert<Out>(args.start + i * args.step);
}
