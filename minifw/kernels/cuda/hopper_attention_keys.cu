// hopper_attention_keys: the gradients of k and v.
//
// Reads   q, k, v, grad (batch, heads, length, 64); the rows that hopper_attention_queries left
// Writes  grad_k, grad_v
//
// Its scores are transposed, with a row per key, so they feed the next products from registers.
#include "hopper_attention.cuh"

using Args = BackwardArgs;

struct Shared {
  Tile q[STAGES], grad[STAGES], k, v;
  Rows rows[STAGES];
  Barrier arrived[STAGES + 1];  // the last is for the block's own tiles
};

KERNEL(THREADS, 3) {
  Shared& shared = aligned_shared<Shared>();
  const uint32 tiles = tiles_in(args.keys), query_tiles = tiles_in(args.queries);
  // It starts with the heads that the other kernel ended on, which are still in the cache.
  const uint32 number = blockIdx.x / tiles, tile = blockIdx.x % tiles;
  const uint32 key_heads = uint32(args.heads) / GROUPS;
  const int batch = number / key_heads, head = number % key_heads, key = tile * TILE;
  const uint32 first = CAUSAL ? tile : 0, per_head = query_tiles - first, steps = GROUPS * per_head;

  const auto fetch = [&](uint32 step) {
    const int member = GROUPS > 1 ? step / per_head : 0, seen = first + step - member * per_head;
    const int stage = step % STAGES, query_head = head * GROUPS + member;
    Barrier& arrived = shared.arrived[stage];
    arrived.arrive_expecting(2 * sizeof(Tile) + sizeof(Rows));
    copy_rows(&shared.q[stage], args.q, batch, query_head, seen * TILE, arrived);
    copy_rows(&shared.grad[stage], args.grad, batch, query_head, seen * TILE, arrived);
    const Rows* rows = args.rows + (int64(number) * GROUPS + member) * query_tiles + seen;
    copy_bytes(&shared.rows[stage], rows, sizeof(Rows), arrived);
  };
  Barrier& own_arrived = shared.arrived[STAGES];
  if (threadIdx.x == 0) {
    prepare(shared.arrived);
    own_arrived.arrive_expecting(2 * sizeof(Tile));
    copy_rows(&shared.k, args.k, batch, head, key, own_arrived);
    copy_rows(&shared.v, args.v, batch, head, key, own_arrived);
    EACH(step, STAGES - 1)
      if (step < steps) fetch(step);
  }
  __syncthreads();
  own_arrived.wait(0);

  const float gain = float(args.scale) * LOG2_E;
  Sums grad_k = {}, grad_v = {};
#pragma unroll 1
  for (uint32 step = 0; step < steps; ++step) {
    const Tile &q = shared.q[step % STAGES], &grad = shared.grad[step % STAGES];
    const Rows& rows = shared.rows[step % STAGES];
    Sums weights, grads;
    shared.arrived[step % STAGES].wait(step / STAGES);
    open_batch();
    start_scores(weights, shared.k, q);
    start_scores(grads, shared.v, grad);
    __syncthreads();  // everyone is done with the previous stage
    if (threadIdx.x == 0 && step + STAGES - 1 < steps) fetch(step + STAGES - 1);

    finish_batches<1>(weights);
    EACH(i, 32) weights[i] = fast_exp2(weights[i] * gain - rows.shift[column_of(i)]);
    if (CAUSAL && (GROUPS > 1 ? step % per_head : step) == 0)
      EACH(i, 32)
        if (row_of(i) > column_of(i)) weights[i] = 0;
    finish_batches<0>(grads);
    EACH(i, 32) grads[i] = weights[i] * (grads[i] - rows.flow[column_of(i)]);
    Held kept, grad_scores;
    hold(kept, weights);
    hold(grad_scores, grads);
    pin(kept);
    pin(grad_scores);
    open_batch();
    start_adding(grad_v, kept, grad);
    start_adding(grad_k, grad_scores, q);
    close_batch();
    finish_batches<0>(grad_v, grad_k);
    hand_to_copy_engine();  // `rows` has been read
  }
  rotate(grad_k, args.angles, batch, key, args.keys);
  __syncthreads();
  store_rows(args.grad_k, batch, head, key, args.keys, grad_k, args.scale, args.scale, shared.k);
  store_rows(args.grad_v, batch, head, key, args.keys, grad_v, 1, 1, shared.v);
}
