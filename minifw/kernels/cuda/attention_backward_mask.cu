// attention_backward_mask: the scores' gradient, summed over all that an additive mask repeats for.
//
// Reads   forward's operands and results, grad, and the prepared rows
// Writes  partial_sums (splits, the mask's elements); if one row serves every query, TILE times
//         as many, since a tile's rows are not added up here
//
// A block owns a tile of the mask, and visits its split's share of the heads that use the tile.
#include "attention_backward.cuh"

struct Shared {
  Rows<KEY_SIZE> q, k;
  Rows<VALUE_SIZE> grad, v;
};

KERNEL(THREADS) {
  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  const Operands& in = args.in;
  const Problem& problem = in.problem;
  const int queries = problem.queries, keys = problem.keys, warp_row = uniform(warp_top());
  const uint32 heads = problem.heads, key_heads = problem.key_heads();
  const Philox philox = philox_of(problem);

  // Along each dimension, either the block's place or its visit's number gives the position.
  const uint32 sizes[3] = {uint32(tiles_in(queries)), heads, uint32(args.batch)};
  const uint32 own[3] = {uint32(tiles_in(args.mask_queries)), uint32(args.mask_heads),
                         uint32(args.mask_batch)};
  const int key = blockIdx.x % tiles_in(keys) * TILE;
  uint32 split = blockIdx.x / tiles_in(keys), place[3], visits = 1;
  EACH(dim, 3) {
    place[dim] = split % own[dim];
    split /= own[dim];
    visits *= sizes[dim] / own[dim];
  }

  Scores sums[TILE / GROUP] = {};
  for (uint32 visit = split; visit < visits; visit += args.splits) {
    uint32 at[3], rest = visit;
    EACH(dim, 3) {
      at[dim] = place[dim] + rest % (sizes[dim] / own[dim]);
      rest /= sizes[dim] / own[dim];
    }
    const uint32 head = at[2] * heads + at[1];
    const int query = at[0] * TILE;
    const Sight sight(in.masks, problem, head);
    const uint32 summary = sight.summary(query, key);
    const Span seen = sight.keys_of(query);
    if (key < seen.first || key >= seen.end || !sight.sees(query, key)) continue;
    __syncthreads();  // everyone is done with the last visit's tiles
    fetch<false>(shared.q, in.q.at(head, heads), query, queries);
    fetch<false>(shared.grad, args.grad.at(head, heads), query, queries);
    fetch<true>(shared.k, in.k.at(head / GROUPS, key_heads), key, keys);
    fetch<true>(shared.v, in.v.at(head / GROUPS, key_heads), key, keys);
    const Row* own_rows = args.rows_of(head) + query + own_row(0);
    const Row rows[2] = {own_rows[0], own_rows[8]};
    wait_for_copies();
    __syncthreads();
    EACH(group, TILE / GROUP) {
      const int top = group * GROUP;
      if (sight.misses(summary, query, warp_row, key, top)) continue;
      Scores weights = {}, grad_scores = {};
      add_scores(weights, shared.q, shared.k, top);
      add_scores(grad_scores, shared.grad, shared.v, top);
      sight.apply(weights, problem.scale, summary, query, warp_row, key, top);
      differentiate(weights, grad_scores, rows, philox, problem, head, query, key + top);
      EACH(half, 2)
        EACH(i, 8) sums[group](half, i) += grad_scores(half, i);
    }
  }

  const int64 matrices = args.mask_batch * args.mask_heads, matrix = place[2] * own[1] + place[1];
  EACH(half, 2) {
    const bool one_row = args.mask_queries == 1;
    const int64 part = one_row ? int64(split) * TILE + own_row(half) : split;
    const int query = one_row ? 0 : place[0] * TILE + own_row(half);
    Value* row =
        args.partial_sums + ((part * matrices + matrix) * args.mask_queries + query) * keys;
    EACH(group, TILE / GROUP)
      EACH(i, 8) {
        const int column = key + group * GROUP + own_keys() + i;
        if (exists(query, queries) && exists(column, keys)) row[column] = sums[group](half, i);
      }
  }
}
