// sort_merge: merge sorted runs in pairs. A block makes one tile of a merged run. See sort.cuh.
#include "sort.cuh"

struct Args {
  const Item* items;
  Runs out;
  int64 pitch, length;  // of the runs that are read
  int64 size, width;    // of a row, and of the part of it that each of those runs came from
  int64 pairs_per_row, tiles_per_pair;
};

// How many of the merge's first `rank` items come from `a`. A warp probes several places at once,
// since each step waits for memory.
INLINE int64 taken_from_first(const Item* a, int64 a_size, const Item* b, int64 b_size,
                              int64 rank) {
  constexpr int PROBES = 8;
  const int lane = threadIdx.x % 32;
  int64 low = rank > b_size ? rank - b_size : 0, high = least(rank, a_size);
  while (low < high) {
    const int64 step = (high - low) / (PROBES + 1) + 1, probe = low + (lane + 1) * step - 1;
    const bool is_taken = lane < PROBES && probe < high && a[probe] < b[rank - 1 - probe];
    low += __popc(__ballot_sync(~0u, is_taken)) * step;
    high = least(high, low + step - 1);
  }
  return low;
}

KERNEL(THREADS) {
  __shared__ Tile tile;
  __shared__ int64 cuts[2];
  const uint32 block = own_block(), tiles = args.tiles_per_pair, pairs = args.pairs_per_row;
  const int64 row = block / tiles / pairs, pair = block / tiles % pairs;
  const int64 rest = args.size - 2 * pair * args.width, begin = int64(block % tiles) * TILE;
  const int64 count = least(TILE, least(args.out.length, rest) - begin);
  if (count <= 0) return;
  const Item *a = args.items + row * args.pitch + 2 * pair * args.length, *b = a + args.length;
  const int64 a_size = least(args.length, rest);
  const int64 b_size = rest > args.width ? least(args.length, rest - args.width) : 0;

  const int warp = threadIdx.x / 32;
  if (warp < 2) {
    const int64 cut = taken_from_first(a, a_size, b, b_size, begin + warp * count);
    if (threadIdx.x % 32 == 0) cuts[warp] = cut;
  }
  __syncthreads();
  const int from_a = cuts[1] - cuts[0];
  a += cuts[0], b += begin - cuts[0];
  Item own[ITEMS];
  EACH(i, ITEMS) {
    const int slot = i * THREADS + threadIdx.x;
    own[i] = slot < count ? *(slot < from_a ? a + slot : b + (slot - from_a)) : last_item();
  }
  EACH(i, ITEMS) tile[i * THREADS + threadIdx.x] = own[i];
  __syncthreads();

  tile.merge(0, from_a, TILE, threadIdx.x * ITEMS, own);
  tile.refill(own);
  EACH(i, ITEMS) {
    const int slot = i * THREADS + threadIdx.x;
    if (slot < count) args.out.put(row, pair, begin + slot, tile[slot]);
  }
}
