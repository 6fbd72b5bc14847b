// attention_backward: the gradients of k and v, and with WHOLE_HEAD that of q as well.
//
// Reads   forward's operands and results, and grad; unless WHOLE_HEAD, the rows that
//         attention_backward_queries prepared
// Writes  grad_k, grad_v and perhaps grad_q, with contiguous rows
//
// For a tile of keys, a block sums grad_k and grad_v in registers while the queries stream past,
// those of every head that shares the keys. With WHOLE_HEAD it takes each tile in turn, so that no
// score is computed twice. Between tiles, grad_q's sums then wait in `partial_sums`, where each
// thread meets only what it wrote itself.
#include "attention_backward.cuh"

struct Shared {
  Rows<KEY_SIZE> k, q[STAGES];
  Rows<VALUE_SIZE> v, grad[STAGES];
  Square weights, grad_scores;  // by query and key: stored by queries' warps, read by keys'
  Row rows[SHARED_ROWS ? SHARED_ROWS : 1];
};

// A tile of queries meeting a tile of keys. Unseen ones are left out, except that all of a whole
// head's queries meet the first keys, and each head's last queries meet all: so sums have a start.
struct Visit {
  int member, query;  // `member` counts the heads of a group
};

INLINE int last_query_of(const Sight& sight, int key) {
  return maximum(sight.queries_of(key).end - 1, 0) / TILE * TILE;
}

INLINE int next_query(const Sight& sight, int query, int key) {
  const int last = last_query_of(sight, key);
  query = minimum(maximum(query, sight.queries_of(key).first), last);
  if (present<Mask> && !(WHOLE_HEAD && key == 0))
    while (query < last && !sight.sees(query, key)) query += TILE;
  return query;
}

INLINE bool visits_again(const Sight& sight, int query, int key) {
  if (query == last_query_of(sight, key)) return key + TILE < sight.keys;
  for (key += TILE; key < sight.keys_of(query).end; key += TILE)
    if (sight.sees(query, key)) return true;
  return false;
}

INLINE void share(Square& square, const Scores& scores, int top) {
  EACH(half, 2) {
    Pack<Value, 8> eight;
    EACH(i, 8) eight[i] = scores(half, i);
    store(&square.at[own_row(half)][top + own_keys()], eight);
  }
}

KERNEL(THREADS, BLOCKS) {
  constexpr int PARTS = Rows<KEY_SIZE>::WIDTH / 8;
  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  const Operands& in = args.in;
  const Problem& problem = in.problem;
  const int queries = problem.queries, keys = problem.keys, tiles = tiles_in(queries);
  const uint32 blocks_a_head = WHOLE_HEAD ? 1 : tiles_in(keys),
               key_head = blockIdx.x / blocks_a_head;
  const int first_key = blockIdx.x % blocks_a_head * TILE, end = WHOLE_HEAD ? keys : first_key + 1;
  const uint32 heads = problem.heads, key_heads = problem.key_heads();
  const Philox philox = philox_of(problem);
  const Value scale = problem.scale, keep_scale = problem.dropout.keep_scale;

  const auto head_of = [&](int member) { return key_head * GROUPS + (GROUPS > 1 ? member : 0); };
  const auto seek = [&](int member, int query, int key) {
    return Visit{member, next_query(Sight(in.masks, problem, head_of(member)), query, key)};
  };
  const auto fetch_queries = [&](int stage, Visit visit) {
    const uint32 head = head_of(visit.member);
    fetch<false>(shared.q[stage], in.q.at(head, heads), visit.query, queries);
    fetch<false>(shared.grad[stage], args.grad.at(head, heads), visit.query, queries);
  };
  const auto fetch_keys = [&](int key) {
    fetch<true>(shared.k, in.k.at(key_head, key_heads), key, keys);
    fetch<true>(shared.v, in.v.at(key_head, key_heads), key, keys);
  };
  const auto rows_of = [&](uint32 head) { return SHARED_ROWS ? shared.rows : args.rows_of(head); };
  fetch_keys(first_key);
  Visit next = seek(0, 0, first_key);
  fetch_queries(0, next);
  if (WHOLE_HEAD) prepare_rows(rows_of(key_head), args, key_head, 0, tiles * TILE);
  const int warp_row = uniform(warp_top());

  for (int key = first_key, stage = 0; key < end; key += TILE) {
    const bool is_last_key = key + TILE >= end;
    Sums<KEY_SIZE> grad_k = {};
    Sums<VALUE_SIZE> grad_v = {};
    for (bool is_last = false; !is_last; stage ^= STAGES - 1) {
      const uint32 head = head_of(next.member);
      const Sight sight(in.masks, problem, head);
      const int query = next.query;
      const uint32 summary = sight.summary(query, key);
      const bool ends_head = query == last_query_of(sight, key);
      is_last = ends_head && (GROUPS == 1 || next.member == GROUPS - 1);
      const bool goes_on = !(is_last && is_last_key);
      if (!ends_head) next = seek(next.member, query + TILE, key);
      else if (!is_last) next = seek(next.member + 1, 0, key);
      else if (goes_on) next = seek(0, 0, key + TILE);

      auto* carried = reinterpret_cast<Pack<Value, 4>*>(args.partial_sums) + threadIdx.x +
                      (int64(head) * tiles + uint32(query) / TILE) * (PARTS * THREADS);
      Sums<KEY_SIZE> grad_q;
      EACH(part, PARTS) {
        const auto sums = WHOLE_HEAD && key > 0 ? carried[part * THREADS] : Pack<Value, 4>{};
        EACH(i, 4) grad_q.at[part][i] = sums[i];
      }
      wait_for_copies();
      __syncthreads();  // this stage has arrived; the other and the squares are free
      if (STAGES == 2 && goes_on) fetch_queries(stage ^ 1, next);

      const Row* own_rows = rows_of(head) + query + own_row(0);
#pragma unroll(TENSOR_CORES ? 2 : 1)
      for (int top = 0; top < TILE; top += GROUP) {
        if (sight.misses(summary, query, warp_row, key, top)) continue;
        const Row rows[2] = {own_rows[0], own_rows[8]};
        Scores weights = {}, grad_scores = {};
        add_scores(weights, shared.q[stage], shared.k, top);
        add_scores(grad_scores, shared.grad[stage], shared.v, top);
        sight.apply(weights, scale, summary, query, warp_row, key, top);
        differentiate(weights, grad_scores, rows, philox, problem, head, query, key + top);
        share(shared.weights, weights, top);
        share(shared.grad_scores, grad_scores, top);
        if (WHOLE_HEAD) add_weighted(grad_q, grad_scores, shared.k, top);
      }
      if (WHOLE_HEAD && visits_again(sight, query, key)) {
        EACH(part, PARTS) {
          const Value* four = grad_q.at[part];
          carried[part * THREADS] = {{four[0], four[1], four[2], four[3]}};
        }
      } else if (WHOLE_HEAD) {
        store_rows(args.grad_q.at(head, heads), grad_q, query, queries, own_rows[0].passing(scale),
                   own_rows[8].passing(scale));
      }

      __syncthreads();  // the squares are whole, and everyone is done with these keys and values
      if (is_last && goes_on) fetch_keys(key + TILE);
#pragma unroll(TENSOR_CORES ? 4 : 1)
      for (int top = 0; top < TILE; top += 16) {
        if (sight.misses(summary, query, top, key, warp_row)) continue;
        add_transposed(grad_v, shared.weights, shared.grad[stage], top);
        add_transposed(grad_k, shared.grad_scores, shared.q[stage], top);
      }
      if (STAGES == 1 && goes_on) {
        __syncthreads();
        fetch_queries(0, next);
      }
    }
    store_rows(args.grad_k.at(key_head, key_heads), grad_k, key, keys, scale, scale);
    store_rows(args.grad_v.at(key_head, key_heads), grad_v, key, keys, keep_scale, keep_scale);
  }
}
