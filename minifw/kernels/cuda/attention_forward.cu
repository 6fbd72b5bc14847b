// attention_forward: out = drop(softmax(scale * q @ k.T)) @ v, for short sequences.
//
// Reads   q, k, v (batch, heads, length, HEAD) in a half type, with rows aligned to 16 bytes
// Writes  out likewise; log_total (batch, heads, queries), each row's logsumexp
// Needs   a positive scale; with dropout, a number of keys that 8 divides
//
// A block keeps 64 queries and streams the keys past them, rescaling its sums whenever a row's
// peak rises. The next keys and values arrive while the present ones are used.
#include "attention.cuh"

struct Args {
  Heads<Q_STRIDE> q;
  Heads<K_STRIDE> k;
  Heads<V_STRIDE> v;
  Heads<OUT_STRIDE> out;
  float* log_total;
  Problem problem;
};

struct Shared {
  Rows k[2], v[2];  // the queries pass through k[1] on their way to registers
};

KERNEL(THREADS, 4) {
  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  const Problem& problem = args.problem;
  const int queries = problem.queries, keys = problem.keys, tiles = (queries + TILE - 1) / TILE;
  // A head's blocks run together and share its keys in the cache, the longest of them first.
  const uint32 head = own_block() / tiles;
  const int query = (tiles - 1 - blockIdx.x % tiles) * TILE;
  const int last_key = CAUSAL ? minimum(keys, query + TILE) : keys;
  const auto k = args.k.at(head, problem.heads);
  const auto v = args.v.at(head, problem.heads);
  const int warp_query = query + uniform(warp_top());

  fetch<false>(shared.k[1], args.q.at(head, problem.heads), query, queries);
  fetch<true>(shared.k[0], k, 0, keys);
  fetch<true>(shared.v[0], v, 0, keys);
  const Philox philox = philox_of(problem);
  const float scale = float(problem.scale) * LOG2_E;
  wait_for_copies();
  __syncthreads();
  uint32 q[HEAD / 16][4];
  EACH(part, HEAD / 16) load_down<false>(q[part], shared.k[1], warp_top(), 16 * part);

  HeadSums out = {};
  float peak[2] = {lowest<float>(), lowest<float>()}, total[2] = {};
  for (int tile = 0, stage = 0; tile < last_key; tile += TILE, stage ^= 1) {
    wait_for_copies();
    __syncthreads();  // this stage has arrived, and everyone is done with the other
    if (tile + TILE < last_key) {
      fetch<true>(shared.k[stage ^ 1], k, tile + TILE, keys);
      fetch<true>(shared.v[stage ^ 1], v, tile + TILE, keys);
    }
    EACH(group, TILE / GROUP) {
      const int top = group * GROUP, key = tile + top;
      if (!exists(key, keys) || (CAUSAL && key >= warp_query + 16)) break;
      Scores scores = {};
      EACH(part, HEAD / 16) add_scores(scores, q[part], shared.k[stage], top, 16 * part);
      mask(scores, query, warp_query, key, keys);
      EACH(half, 2) {
        float highest = peak[half];
        EACH(i, 8) highest = fmaxf(highest, score(scores, half, i));
        highest = across_quad(highest, [](float x, float y) { return fmaxf(x, y); });
        const float shift = highest == lowest<float>() ? 0 : highest * scale;
        const float shrink = fast_exp2(peak[half] * scale - shift);
        peak[half] = highest;
        total[half] *= shrink;
        EACH(part, HEAD / 8)
          EACH(i, 2) out[part][2 * half + i] *= shrink;
        const Kept kept(philox, problem, head, query + own_row(half), key);
        EACH(i, 8) {
          const float weight = fast_exp2(score(scores, half, i) * scale - shift);
          total[half] += weight;
          score(scores, half, i) = kept[i] ? weight : 0;
        }
      }
      add_weighted(out, scores, shared.v[stage], top);
    }
  }

  float factor[2];
  EACH(half, 2) {
    const float sum = quad_sum(total[half]);
    factor[half] = float(problem.dropout.keep_scale) * fast_inverse(sum);
    const int row = query + own_row(half);
    if (exists(row, queries) && lane() % 4 == 0)
      args.log_total[int64(head) * queries + row] = peak[half] * float(problem.scale) + __logf(sum);
  }
  store_rows(args.out.at(head, problem.heads), out, query, queries, factor[0], factor[1]);
}
