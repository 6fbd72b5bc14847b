// choose: one index from each contiguous row of weights, as `Choose` in ops/choosing.py defines it.
//
// A block takes a row, and each of its warps a stretch of it. The warp whose shares cover the drawn
// target then looks for it. Bad weights are flagged and give index 0.
#include "rows.cuh"
#include "sampling.cuh"
#include "scalar.cuh"

struct Args {
  const T* weights;
  const double* fractions;
  int64* out;
  int64 size;
  float64 most;  // the share of the largest weight
  IndexCheck check;
};

constexpr int WARPS = THREADS / 32;

// The sum over this lane and those below it.
INLINE int64 running_sum(int64 value, int lane) {
  EACH(step, 5) {
    const int64 below = __shfl_sync(~0u, value, lane - (1 << step) & 31);
    if (lane >= 1 << step) value += below;
  }
  return value;
}

KERNEL(THREADS) {
  const int64 row = own_row();
  const T* weights = args.weights + row * args.size;
  Value largest = 0;
  for (int i = threadIdx.x; i < args.size; i += THREADS) {
    const Value weight = widen(weights[i]);
    largest = maximum(largest, weight >= 0 ? weight : highest<Value>());
  }
  largest = across_row(largest, [](Value x, Value y) { return maximum(x, y); });
  if (!(largest > 0 && largest < highest<Value>())) {
    blame(args.check, row);
    args.out[row] = 0;
    return;
  }

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int begin = args.size * warp / WARPS, end = args.size * (warp + 1) / WARPS;
  const auto share = [&](int i) {
    return i < end ? int64(double(widen(weights[i])) / double(largest) * args.most) : 0;
  };
  int64 own = 0;
  for (int i = begin + lane; i < end; i += 32) own += share(i);
  own = running_sum(own, lane);
  __shared__ int64 by_warp[WARPS];
  if (lane == 31) by_warp[warp] = own;
  __syncthreads();
  int64 total = 0, before = 0;
  EACH(other, WARPS) {
    if (other == warp) before = total;
    total += by_warp[other];
  }

  int64 left = minimum(int64(args.fractions[row] * total), total - 1) - before;
  if (left >= by_warp[warp]) return;
  for (int i = begin + lane; left >= 0; i += 32) {
    const int64 width = share(i), reach = running_sum(width, lane);
    if (reach - width <= left && left < reach) args.out[row] = i;
    left -= __shfl_sync(~0u, reach, 31);
  }
}
