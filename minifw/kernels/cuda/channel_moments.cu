// channel_moments: each channel's mean and squared deviations, by Welford's method; or its sum and
// sum of squares
//
// Reads   x (outer, channels, inner)
// Writes  partials (gridDim.y, channels), which channel_totals then merges
// Needs   a packed tensor
//
// Bandwidth-bound: one pass.
#include "channels.cuh"

struct Args {
  const X* x;
  Tally<1>* partials;
  Channels shape;
};

KERNEL(THREADS, BLOCKS) {
  const Part part = own_part(args.shape);
  part.report<WELFORD>(part.measure<WELFORD>(args.x), args.partials);
}
