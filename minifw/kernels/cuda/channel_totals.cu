// channel_totals: merges the blocks' tallies into a mean and a variance, or into two sums
//
// Reads   partials (parts, channels)
// Writes  first, second (channels,); and the same unrounded into totals, for a kernel that follows
// Needs   `lanes` channels to a block. Any output may be absent.
#include "tally.cuh"

struct Args {
  const Tally<1>* partials;
  First* first;
  Second* second;
  Totals *first_totals, *second_totals;
  int64 parts, channels, lanes;
};

KERNEL(THREADS) {
  const int lanes = args.lanes;
  const int64 channel = int64(blockIdx.x) * lanes + threadIdx.x % lanes;
  Tally<1> tally = {};
  if (channel < args.channels)
    for (int64 part = threadIdx.x / lanes; part < args.parts; part += THREADS / lanes)
      tally.merge<WELFORD>(args.partials[part * args.channels + channel]);
  merge_across_block<WELFORD>(tally, lanes);
  if (threadIdx.x >= lanes || channel >= args.channels) return;

  const Value second = WELFORD ? tally.second[0] / tally.count : tally.second[0];
  store_one(args.first + channel, tally.first[0]);
  store_one(args.second + channel, second);
  store_one(args.first_totals + channel, tally.first[0]);
  store_one(args.second_totals + channel, second);
}
