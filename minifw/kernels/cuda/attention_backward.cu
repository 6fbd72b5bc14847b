// attention_backward: the gradients of q, k and v, as derived in ops/attention.py.
//
// Reads   q, k, v, out, grad and log_total
// Writes  grad_q, grad_k, grad_v, with any strides that keep rows aligned
// Needs   what forward needs, and at most LONGEST queries
//
// One block owns a whole head, so it needs no atomics and repeats bit for bit. For each tile of
// keys it sums grad_k and grad_v in registers while the queries stream past. Between tiles,
// grad_q's float32 sums wait in `carried`, where each thread meets only what it wrote itself.
#include "attention.cuh"

struct Args {
  Heads<Q_STRIDE> q;
  Heads<K_STRIDE> k;
  Heads<V_STRIDE> v;
  Heads<OUT_STRIDE> out;
  Heads<GRAD_STRIDE> grad;
  Heads<GRAD_Q_STRIDE> grad_q;
  Heads<GRAD_K_STRIDE> grad_k;
  Heads<GRAD_V_STRIDE> grad_v;
  const float* log_total;
  Pack<float, 4>* carried;
  Problem problem;
};

using Square = Half[TILE][TILE + PAD];

struct Shared {
  Rows k, v, q[2], grad[2];
  Square weights, grad_scores;  // by query and key: stored by queries' warps, read by keys'
  struct alignas(8) {
    float flow;   // rowsum(grad * out)
    float shift;  // log_total, to base 2
  } rows[LONGEST];
};

// Four threads take a row. Doing this once up front keeps memory's latency out of the main loop.
INLINE void prepare_rows(Shared& shared, const Args& args, uint32 head, int tiles) {
  constexpr int WIDTH = HEAD >= 32 ? 8 : 4;
  const int queries = args.problem.queries;
  const auto grad = args.grad.at(head, args.problem.heads);
  const auto out = args.out.at(head, args.problem.heads);
#pragma unroll 4
  for (int row = threadIdx.x / 4; row < tiles * TILE; row += THREADS / 4) {
    float flow = 0, shift = 0;
    if (exists(row, queries)) {
      shift = args.log_total[int64(head) * queries + row] * LOG2_E;
      EACH(part, HEAD / (4 * WIDTH)) {
        const int column = (4 * part + lane() % 4) * WIDTH;
        const auto x = load<float, WIDTH>(grad[row] + column),
                   y = load<float, WIDTH>(out[row] + column);
        EACH(i, WIDTH) flow += x[i] * y[i];
      }
    }
    flow = quad_sum(flow);
    if (lane() % 4 == 0) shared.rows[row] = {flow, shift};
  }
}

INLINE void share(Square& square, Scores& scores, int top) {
  EACH(half, 2) {
    Pack<float, 8> eight;
    EACH(i, 8) eight[i] = score(scores, half, i);
    store(&square[own_row(half)][top + own_keys()], eight);
  }
}

KERNEL(THREADS, 3) {
  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  const Problem& problem = args.problem;
  const int queries = problem.queries, keys = problem.keys, tiles = (queries + TILE - 1) / TILE;
  const uint32 head = blockIdx.x, heads = problem.heads;
  const Philox philox = philox_of(problem);
  const float scale = problem.scale, keep_scale = problem.dropout.keep_scale;

  const auto fetch_queries = [&](int stage, int query) {
    fetch<false>(shared.q[stage], args.q.at(head, heads), query, queries);
    fetch<false>(shared.grad[stage], args.grad.at(head, heads), query, queries);
  };
  const auto fetch_keys = [&](int key) {
    fetch<true>(shared.k, args.k.at(head, heads), key, keys);
    fetch<true>(shared.v, args.v.at(head, heads), key, keys);
  };
  fetch_keys(0);
  fetch_queries(0, 0);
  prepare_rows(shared, args, head, tiles);
  const int warp_row = uniform(warp_top());

  for (int tile = 0, stage = 0; tile < keys; tile += TILE) {
    const bool is_last_tile = tile + TILE >= keys;
    HeadSums grad_k = {}, grad_v = {};
    for (int query = CAUSAL ? tile : 0; query < queries; query += TILE, stage ^= 1) {
      const bool is_last_query = query + TILE >= queries, on_diagonal = CAUSAL && query == tile;
      Pack<float, 4>* carried =
          args.carried + (int64(head) * tiles + query / TILE) * (TILE * HEAD / 4) + threadIdx.x;
      HeadSums grad_q;
      EACH(part, HEAD / 8) {
        const auto sums = tile == 0 ? Pack<float, 4>{} : carried[part * THREADS];
        EACH(i, 4) grad_q[part][i] = sums[i];
      }
      wait_for_copies();
      __syncthreads();  // this stage has arrived; the other and the squares are free
      if (!is_last_query) fetch_queries(stage ^ 1, query + TILE);
      else if (!is_last_tile) fetch_queries(stage ^ 1, CAUSAL ? tile + TILE : 0);

      EACH(group, TILE / GROUP) {
        const int top = group * GROUP;
        if (on_diagonal && top >= warp_row + 16) break;
        Scores weights = {}, grad_scores = {};
        EACH(part, HEAD / 16) {
          uint32 a[4];
          load_down<false>(a, shared.q[stage], warp_top(), 16 * part);
          add_scores(weights, a, shared.k, top, 16 * part);
          load_down<false>(a, shared.grad[stage], warp_top(), 16 * part);
          add_scores(grad_scores, a, shared.v, top, 16 * part);
        }
        mask(weights, query, query + warp_row, tile + top, keys);
        EACH(half, 2) {
          const auto row = shared.rows[query + own_row(half)];
          const Kept kept(philox, problem, head, query + own_row(half), tile + top);
          EACH(i, 8) {
            const float weight = fast_exp2(score(weights, half, i) * (scale * LOG2_E) - row.shift);
            const float through = kept[i] ? score(grad_scores, half, i) : 0;
            score(grad_scores, half, i) = weight * (through * keep_scale - row.flow);
            score(weights, half, i) = kept[i] ? weight : 0;
          }
        }
        share(shared.weights, weights, top);
        share(shared.grad_scores, grad_scores, top);
        add_weighted(grad_q, grad_scores, shared.k, top);
      }
      if (on_diagonal || is_last_tile) {
        store_rows(args.grad_q.at(head, heads), grad_q, query, queries, scale, scale);
      } else {
        EACH(part, HEAD / 8) {
          const float* four = grad_q[part];
          carried[part * THREADS] = {{four[0], four[1], four[2], four[3]}};
        }
      }

      __syncthreads();  // the squares are whole, and everyone is done with these keys and values
      if (is_last_query && !is_last_tile) fetch_keys(tile + TILE);
      EACH(part, TILE / 16) {
        if (on_diagonal && 16 * part < warp_row) continue;  // these queries see none of its keys
        uint32 a[4];
        load_across<true>(a, shared.weights, 16 * part, warp_top());
        add_rows(grad_v, a, shared.grad[stage], 16 * part);
        load_across<true>(a, shared.grad_scores, 16 * part, warp_top());
        add_rows(grad_k, a, shared.q[stage], 16 * part);
      }
    }
    store_rows(args.grad_k.at(head, heads), grad_k, tile, keys, scale, scale);
    store_rows(args.grad_v.at(head, heads), grad_v, tile, keys, keep_scale, keep_scale);
  }
}
