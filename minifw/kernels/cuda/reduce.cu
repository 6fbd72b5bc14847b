// reduce: fold some dimensions with COMBINE.
//
// Reads   x with any strides
// Writes  out (gridDim.y, outputs), contiguous: each block row folds its own stretch of the input
//
// `lanes` threads share an output. They are neighbours if the folded dimension is innermost, and
// otherwise neighbours take different outputs, so loads coalesce either way. In the second case a
// thread takes VECTOR outputs at once, and `outputs` counts such packs. The order is fixed.
#include "scalar.cuh"
#include "strided.cuh"

struct Args {
  const X* x;
  Out* out;
  int64 outputs, length, stretch, lanes, lanes_adjoin;
  Strides<1, KEPT_RANK> kept;
  Strides<1, FOLDED_RANK> folded;
};

constexpr int AT_ONCE = 8;  // loads in flight per thread
using Totals = Pack<T, VECTOR>;

INLINE T combine(T x, T y) { return COMBINE; }
INLINE void fold(Totals& total, const Totals& more) {
  EACH(i, VECTOR) total[i] = combine(total[i], more[i]);
}

KERNEL(THREADS) {
  __shared__ Totals totals[THREADS];
  const int lanes = args.lanes, outputs_per_block = THREADS / lanes;
  const int lane = args.lanes_adjoin ? threadIdx.x % lanes : threadIdx.x / outputs_per_block;
  const int slot = args.lanes_adjoin ? threadIdx.x / lanes : threadIdx.x % outputs_per_block;
  const int64 output = int64(blockIdx.x) * outputs_per_block + slot;

  Totals total;
  EACH(i, VECTOR) total[i] = IDENTITY;
  if (output < args.outputs) {
    Index start[1], offset[1];
    args.kept.locate(output, start);
    const Index end = minimum(args.length, (blockIdx.y + 1) * args.stretch);
    for (Index first = blockIdx.y * args.stretch + lane; first < end; first += AT_ONCE * lanes) {
      Pack<X, VECTOR> loaded[AT_ONCE];
      EACH(turn, AT_ONCE)
        if (first + turn * lanes < end) {
          args.folded.locate(first + turn * lanes, offset);
          loaded[turn] = load<X, VECTOR>(args.x + start[0] + offset[0]);
        }
      EACH(turn, AT_ONCE)
        if (first + turn * lanes < end) fold(total, load<T, VECTOR>(loaded[turn].at));
    }
  }

  const int lane_step = args.lanes_adjoin ? 1 : outputs_per_block;
  for (int half = lanes / 2; half > 0; half /= 2) {
    // Readers are the lanes below `half` and writers those from it on, so one barrier is enough.
    if (lane >= half && lane < 2 * half) totals[threadIdx.x] = total;
    __syncthreads();
    if (lane < half) fold(total, totals[threadIdx.x + half * lane_step]);
  }
  if (lane == 0 && output < args.outputs)
    store(args.out + (blockIdx.y * args.outputs + output) * VECTOR, total);
}
