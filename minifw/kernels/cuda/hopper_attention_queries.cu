// hopper_attention_queries: the gradient of q, and what the keys' kernel needs of each query.
//
// Reads   q, k, v, out, grad (batch, heads, length, 64); each row's log of its sum of exponentials
// Writes  grad_q; rows
#include "hopper_attention.cuh"

using Args = BackwardArgs;

struct Shared {
  Tile k[STAGES], v[STAGES], q, grad;  // out passes through the last stage's k
  Barrier arrived[STAGES + 1];         // the last is for the block's own tiles
};

INLINE float low_half(uint32 pair) { return widen(Half{uint16(pair)}); }
INLINE float high_half(uint32 pair) { return widen(Half{uint16(pair >> 16)}); }

// The dot products of the thread's two rows.
INLINE void multiply_rows(float (&dots)[2], const Held& left, const Held& right) {
  EACH(i, 16) {
    const uint32 x = left[i / 4][i % 4], y = right[i / 4][i % 4];
    dots[i % 2] += low_half(x) * low_half(y) + high_half(x) * high_half(y);
  }
  EACH(i, 4) dots[i % 2] += __shfl_xor_sync(~0u, dots[i % 2], 1 + i / 2);
}

KERNEL(THREADS, 3) {
  Shared& shared = aligned_shared<Shared>();
  const int queries = args.queries, keys = args.keys, tiles = tiles_in(queries);
  // A head's blocks run together and share its keys in the cache, the longest of them first.
  const uint32 number = uint32(own_block()) / tiles, tile = uint32(own_block()) % tiles;
  const int batch = number / uint32(args.heads), head = number % uint32(args.heads);
  const int query = tile * TILE, steps = CAUSAL ? tile + 1 : tiles_in(keys);

  const auto fetch = [&](int step) {
    Barrier& arrived = shared.arrived[step % STAGES];
    arrived.arrive_expecting(2 * sizeof(Tile));
    copy_rows(&shared.k[step % STAGES], args.k, batch, head / GROUPS, step * TILE, arrived);
    copy_rows(&shared.v[step % STAGES], args.v, batch, head / GROUPS, step * TILE, arrived);
  };
  Barrier& own_arrived = shared.arrived[STAGES];
  if (threadIdx.x == 0) {
    prepare(shared.arrived);
    own_arrived.arrive_expecting(3 * sizeof(Tile));
    copy_rows(&shared.q, args.q, batch, head, query, own_arrived);
    copy_rows(&shared.grad, args.grad, batch, head, query, own_arrived);
    copy_rows(&shared.k[STAGES - 1], args.out, batch, head, query, own_arrived);
    EACH(step, STAGES - 1)
      if (step < steps) fetch(step);
  }
  float shift[2], flow[2] = {};
  EACH(half, 2) {  // a row past the end weighs nothing
    const int row = query + row_of(2 * half);
    shift[half] = row < queries ? args.log_totals[int64(number) * queries + row] : highest<float>();
  }
  __syncthreads();
  own_arrived.wait(0);
  Held grad, out;
  hold(grad, shared.grad);
  hold(out, shared.k[STAGES - 1]);
  multiply_rows(flow, grad, out);
  hand_to_copy_engine();  // the stage that held `out`
  EACH(half, 2) {
    Rows& rows = args.rows[own_block()];
    if (lane() % 4 == 0) rows.shift[row_of(2 * half)] = shift[half];
    if (lane() % 4 == 1) rows.flow[row_of(2 * half)] = flow[half];
  }

  const float gain = float(args.scale) * LOG2_E;
  Sums grad_q = {};
#pragma unroll 1
  for (uint32 step = 0; step < steps; ++step) {
    const Tile &k = shared.k[step % STAGES], &v = shared.v[step % STAGES];
    Sums weights, grads;
    shared.arrived[step % STAGES].wait(step / STAGES);
    open_batch();
    start_scores(weights, shared.q, k);
    start_scores(grads, shared.grad, v);
    __syncthreads();  // everyone is done with the previous stage
    if (threadIdx.x == 0 && step + STAGES - 1 < steps) fetch(step + STAGES - 1);

    finish_batches<1>(weights);
    EACH(i, 32) weights[i] = fast_exp2(weights[i] * gain - shift[i / 2 % 2]);
    if (step == steps - 1)
      EACH(i, 32)
        if (is_hidden(i, step * TILE, keys)) weights[i] = 0;
    finish_batches<0>(grads);
    EACH(i, 32) grads[i] = weights[i] * (grads[i] - flow[i / 2 % 2]);
    Held grad_scores;
    hold(grad_scores, grads);
    pin(grad_scores);
    open_batch();
    start_adding(grad_q, grad_scores, k);
    close_batch();
    finish_batches<0>(grad_q);
  }
  rotate(grad_q, args.angles, batch, query, queries);
  __syncthreads();
  store_rows(args.grad_q, batch, head, query, queries, grad_q, args.scale, args.scale, shared.q);
}
