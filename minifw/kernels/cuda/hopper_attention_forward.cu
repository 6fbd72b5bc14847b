// hopper_attention_forward: out = softmax(scale * q @ k.T) @ v, for a positive scale.
//
// Reads   q, k, v (batch, heads, length, 64)
// Writes  out; each row's log of its sum of exponentials, to base 2
//
// The sums are rescaled whenever a row's peak rises.
#include "hopper_attention.cuh"

struct Args {
  TensorMap q, k, v;
  float* log_totals;
  Target out;
  int64 heads, queries, keys;
  float64 scale;
};

struct Shared {
  Tile k[STAGES], v[STAGES], q;
  Barrier arrived[STAGES];
};

template <class Combine> INLINE float across_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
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
    arrived.arrive_expecting((step ? 2 : 3) * sizeof(Tile));
    if (step == 0) copy_rows(&shared.q, args.q, batch, head, query, arrived);
    copy_rows(&shared.k[step % STAGES], args.k, batch, head / GROUPS, step * TILE, arrived);
    copy_rows(&shared.v[step % STAGES], args.v, batch, head / GROUPS, step * TILE, arrived);
  };
  if (threadIdx.x == 0) {
    prepare(shared.arrived);
    EACH(step, STAGES - 1)
      if (step < steps) fetch(step);
  }
  __syncthreads();

  const float gain = float(args.scale) * LOG2_E;
  float peak[2] = {lowest<float>(), lowest<float>()}, total[2] = {};
  Sums out = {};
#pragma unroll 1
  for (uint32 step = 0; step < steps; ++step) {
    Sums scores;
    shared.arrived[step % STAGES].wait(step / STAGES);
    open_batch();
    start_scores(scores, shared.q, shared.k[step % STAGES]);
    __syncthreads();  // everyone is done with the previous stage
    if (threadIdx.x == 0 && step + STAGES - 1 < steps) fetch(step + STAGES - 1);

    finish_batches<0>(scores);
    if (step == steps - 1)
      EACH(i, 32)
        if (is_hidden(i, step * TILE, keys)) scores[i] = lowest<float>();
    float top[2] = {peak[0], peak[1]}, shift[2], shrink[2];
    EACH(i, 32) top[i / 2 % 2] = fmax(top[i / 2 % 2], scores[i]);
    EACH(half, 2) {
      top[half] = across_row(top[half], [](float x, float y) { return fmax(x, y); });
      shift[half] = top[half] == lowest<float>() ? 0 : top[half] * gain;
      shrink[half] = top[half] == peak[half] ? 1 : fast_exp2(peak[half] * gain - shift[half]);
      peak[half] = top[half];
      total[half] *= shrink[half];
    }
    EACH(i, 32) {
      scores[i] = fast_exp2(scores[i] * gain - shift[i / 2 % 2]);
      total[i / 2 % 2] += scores[i];
      out[i] *= shrink[i / 2 % 2];
    }
    Held weights;
    hold(weights, scores);
    pin(weights);
    pin(out);
    open_batch();
    start_adding(out, weights, shared.v[step % STAGES]);
    close_batch();
    finish_batches<0>(out);
  }

  float factor[2];
  EACH(half, 2) {
    const float sum = across_row(total[half], [](float x, float y) { return x + y; });
    const bool blind = sum == 0;  // all its scores are -inf
    factor[half] = blind ? 0 : fast_inverse(sum);
    const int row = query + row_of(2 * half);
    if (row < queries && lane() % 4 == 0)
      args.log_totals[int64(number) * queries + row] =
          blind ? highest<float>() : peak[half] * gain + __log2f(sum);
  }
  __syncthreads();
  store_rows(args.out, batch, head, query, queries, out, factor[0], factor[1], shared.q);
}
