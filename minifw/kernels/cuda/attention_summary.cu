// attention_summary: for each warp's share of each tile of a mask, whether anything is visible, and
// whether any score would change.
//
// Reads   a bool or additive mask (batch, heads, queries, keys), any strides
// Writes  its summaries, once for all the heads and tiles that a broadcast makes alike
#include "attention_mask.cuh"

struct Args {
  Masks masks;
  Problem problem;
  int64 distinct_heads, distinct_tiles;
};

KERNEL(THREADS) {
  const uint32 key_tiles = tiles_in(args.problem.keys), row = blockIdx.x / key_tiles;
  const uint32 tiles = args.distinct_tiles, heads = args.distinct_heads, head = row / tiles;
  const int query = row % tiles * TILE, key = blockIdx.x % key_tiles * TILE;
  const Sight sight(args.masks, args.problem, head / heads * args.problem.heads + head % heads);
  uint32 facts = 0;
  EACH(group, TILE / GROUP)
    EACH(half, 2) {
      const auto eight = sight.read(query + own_row(half), key + group * GROUP);
      EACH(i, 8) {
        const Value change = Sight::masked(0, eight[i]);
        facts |= (VISIBLE * (change != lowest<Value>()) | MIXED * (change != 0)) << group;
      }
    }
  EACH(step, 5) facts |= __shfl_xor_sync(~0u, facts, 1 << step);
  const int byte = threadIdx.x / 32 + lane() * THREADS / 32;  // two warps also fill the word's rest
  if (byte < 4) reinterpret_cast<uint8*>(sight.summary_at(query, key))[byte] = facts;
}
