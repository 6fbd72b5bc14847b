// attention_forward: out = drop(softmax(scale * q @ k.T + mask)) @ v.
//
// Reads   q, k, v (batch, heads, length, size), with contiguous rows; a mask and its summaries
// Writes  out likewise; each row's statistics
//
// A block keeps a tile of queries and streams the keys past them, rescaling its sums whenever a
// row's peak rises.
#include "attention_stream.cuh"

struct Args {
  Operands in;
};

struct Shared {
  Rows<KEY_SIZE> k[2];  // the queries are in k[1]: with two stages, on their way to registers
  Rows<VALUE_SIZE> v[STAGES];
};

KERNEL(THREADS, BLOCKS) {
  Shared& shared = *static_cast<Shared*>(dynamic_shared());
  const Operands& in = args.in;
  const Problem& problem = in.problem;
  const int queries = problem.queries, tiles = tiles_in(queries);
  // A head's blocks run together and share its keys in the cache, the longest of them first.
  const uint32 head = uint32(own_block()) / tiles;
  const int query = (tiles - 1 - blockIdx.x % tiles) * TILE, warp_row = uniform(warp_top());

  fetch<false>(shared.k[1], in.q.at(head, problem.heads), query, queries);
  const KeyStream stream(in, shared.k, shared.v, head, query);
  const Philox philox = philox_of(problem);
  const Value scale = problem.scale, gain = SCALES_FIRST ? LOG2_E : scale * LOG2_E;
  wait_for_copies();
  __syncthreads();
  Held<KEY_SIZE> q(shared.k[1]);

  Sums<VALUE_SIZE> out = {};
  Value peak[2] = {lowest<Value>(), lowest<Value>()}, total[2] = {};
  stream.for_each_group(warp_row, [&](int stage, uint32 summary, int key, int top) {
    Scores scores = {};
    add_scores(scores, q, shared.k[stage], top);
    stream.sight.apply(scores, scale, summary, query, warp_row, key, top);
    EACH(half, 2) {
      Value highest = peak[half];
      EACH(i, 8) highest = fmax(highest, scores(half, i));
      highest = across_quad(highest, [](Value x, Value y) { return fmax(x, y); });
      const Value base = highest == lowest<Value>() ? 0 : highest, shift = base * gain;
      const auto weigh = [&](Value score) {
        return power_of_two(SCALES_FIRST ? (score - base) * gain : score * gain - shift);
      };
      const Value shrink = weigh(peak[half]);
      peak[half] = highest;
      total[half] *= shrink;
      EACH(i, Rows<VALUE_SIZE>::WIDTH / 4) out(half, i) *= shrink;
      const Kept kept(philox, problem, head, query + own_row(half), key + top);
      EACH(i, 8) {
        const Value weight = weigh(scores(half, i));
        total[half] += weight;
        scores(half, i) = kept[i] ? weight : 0;
      }
    }
    add_weighted(out, scores, shared.v[stage], top);
  });

  Value factor[2];
  EACH(half, 2) {
    const Value sum = quad_sum(total[half]);
    const Value inverse = TENSOR_CORES ? fast_inverse(sum) : 1 / sum;
    const Value log_total = TENSOR_CORES ? __logf(sum) * LOG2_E : log2(sum);
    const bool blind = sum == 0;  // it saw nothing
    factor[half] = blind && !BLIND_IS_NAN ? 0 : Value(problem.dropout.keep_scale) * inverse;
    const int row = query + own_row(half);
    if (exists(row, queries) && lane() % 4 == 0)
      in.statistics[int64(head) * queries + row] =
          blind ? Statistics{0, highest<Value>()}
                : Statistics{SCALES_FIRST ? peak[half] : peak[half] * scale, log_total};
  }
  store_rows(in.out.at(head, problem.heads), out, query, queries, factor[0], factor[1]);
}
