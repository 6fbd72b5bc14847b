// channel_moments: each channel's mean and squared deviations, by Welford's method; or its sum and
// sum of squares
//
// Reads   x (outer, channels, inner)
// Writes  partials (gridDim.y, channels), which channel_totals then merges
// Needs   a packed tensor
//
// Bandwidth-bound: one pass, and one division for a whole vector.
#include "channels.cuh"

struct Args {
  const X* x;
  Tally<1>* partials;
  Channels shape;
};

KERNEL(THREADS, BLOCKS) {
  Tally<VECTOR> tally = {};
  const auto read = [&](Index at) { return load<Value, VECTOR>(args.x + at); };
  args.shape.walk<true>(read, [&](Index, const Values& x) {
    const Value share = 1 / ++tally.count;
    EACH(i, VECTOR) {
      const Value gap = WELFORD ? x[i] - tally.first[i] : x[i];
      tally.first[i] += WELFORD ? gap * share : gap;
      tally.second[i] += gap * (WELFORD ? x[i] - tally.first[i] : gap);
    }
  });
  args.shape.report<WELFORD>(tally, args.partials);
}
