// attention_backward_queries: the gradient of q, where no block takes a whole head.
//
// Reads   forward's operands and results, and grad
// Writes  grad_q, and the rows for the other backward kernels
//
// As in forward, a block keeps a tile of queries and streams the keys past them. Computing the
// scores here a second time is the price of needing no atomics.
#include "attention_backward.cuh"

struct Shared {
  Rows<KEY_SIZE> q, k[STAGES];
  Rows<VALUE_SIZE> grad, v[STAGES];
};

KERNEL(THREADS, BLOCKS) {
  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  const Operands& in = args.in;
  const Problem& problem = in.problem;
  const int queries = problem.queries, tiles = tiles_in(queries);
  const uint32 head = uint32(own_block()) / tiles;
  const int query = (tiles - 1 - blockIdx.x % tiles) * TILE, warp_row = uniform(warp_top());

  fetch<false>(shared.q, in.q.at(head, problem.heads), query, queries);
  fetch<false>(shared.grad, args.grad.at(head, problem.heads), query, queries);
  const KeyStream stream(in, shared.k, shared.v, head, query);
  prepare_rows(args.rows_of(head), args, head, query, query + TILE);
  const Philox philox = philox_of(problem);
  const Value scale = problem.scale;
  wait_for_copies();
  __syncthreads();
  const Row* own_rows = args.rows_of(head) + query + own_row(0);
  const Row rows[2] = {own_rows[0], own_rows[8]};
  Held<KEY_SIZE> q(shared.q);
  Held<VALUE_SIZE> grad(shared.grad);

  Sums<KEY_SIZE> grad_q = {};
  stream.for_each_group(warp_row, [&](int stage, uint32 summary, int key, int top) {
    Scores weights = {}, grad_scores = {};
    add_scores(weights, q, shared.k[stage], top);
    add_scores(grad_scores, grad, shared.v[stage], top);
    stream.sight.apply(weights, scale, summary, query, warp_row, key, top);
    differentiate(weights, grad_scores, rows, philox, problem, head, query, key + top);
    add_weighted(grad_q, grad_scores, shared.k[stage], top);
  });
  store_rows(args.grad_q.at(head, problem.heads), grad_q, query, queries, rows[0].passing(scale),
             rows[1].passing(scale));
}
