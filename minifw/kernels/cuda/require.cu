// require: copy a contiguous tensor, and flag the first place met where a condition fails.
#include "sampling.cuh"

struct Args {
  const T* x;
  const bool* holds;
  T* out;
  int64 count, width;
  IndexCheck check;
};

KERNEL(THREADS) {
  const int64 place = global_thread();
  if (place >= args.count) return;
  if (!args.holds[place]) blame(args.check, place / args.width);
  args.out[place] = args.x[place];
}
