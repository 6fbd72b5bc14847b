// finish_sums: add up the rows of partial sums that another kernel left, for all its outputs.
//
// Reads   per output, partials (parts, width), contiguous
// Writes  per output, a vector (width,), by STORES, since each has a type of its own
//
// Block row y serves output y. The order of the additions is fixed.
struct Args {
  const Value* partials[OUTPUTS];
  void* targets[OUTPUTS];
  int64 widths[OUTPUTS];
  int64 parts;
};

constexpr int LANES = THREADS / COLUMNS;

KERNEL(THREADS) {
  __shared__ Value totals[THREADS];
  const int output = blockIdx.y, lane = threadIdx.x / COLUMNS;
  const int64 width = args.widths[output];
  const int64 column = int64(blockIdx.x) * COLUMNS + threadIdx.x % COLUMNS;

  Value total = 0;
  if (column < width) {
#pragma unroll 8
    for (int64 part = lane; part < args.parts; part += LANES)
      total += args.partials[output][part * width + column];
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  if (lane > 0 || column >= width) return;
  EACH(other, LANES - 1) total += totals[(other + 1) * COLUMNS + threadIdx.x];
  STORES
}
