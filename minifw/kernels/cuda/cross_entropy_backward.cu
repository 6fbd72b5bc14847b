// cross_entropy_backward: grad * (softmax(logits) - the smoothed one-hot target).
//
// Reads   grad, target (rows,); logits (rows, width), `step` apart; statistics (rows, 2)
// Writes  out (rows, width), which may be the logits themselves; zero in ignored rows
//
// WITH_LOSS, it is the forward kernel too: it works out the statistics and writes the losses. It
// then reads a row twice, the second time from the cache.
#include "cross_entropy.cuh"

struct Args {
  const Grad* grad;
  const Logits* logits;
  const int64* target;
  const Value* statistics;
  Out* out;
  Value* losses;
  int64 rows, width, step, out_step;
  Loss loss;
};

KERNEL(THREADS, RESIDENT) {
  const bool active = own_row() < args.rows;
  const int64 row = active ? own_row() : 0, width = own_width(args.rows, args.width);
  const Logits* logits = args.logits + row * args.step;
  const int64 target = args.target[row];
  Value peak, log_total;
  if constexpr (WITH_LOSS) {
    const Statistics found = row_statistics(logits, width);
    peak = found.peak, log_total = log(found.total);
    if (active && row_lane() == 0) args.losses[row] = args.loss.of(logits, width, target, found);
    __syncthreads();  // the target's logit is read before it is overwritten
  } else {
    peak = args.statistics[2 * row], log_total = args.statistics[2 * row + 1];
  }
  const Value grad = convert<Value>(args.grad[row]), smoothing = args.loss.smoothing;
  const Value spread = smoothing / args.width, on_target = 1 - smoothing + spread;
  EACH_COLUMN(column, width) {
    auto x = load<Value, VECTOR>(logits + column);
    const int own = uint64(target - column) < VECTOR ? int(target - column) : -1;
    EACH(i, VECTOR) {
      const Value error = fast_exp(x[i] - peak - log_total) - (i == own ? on_target : spread);
      x[i] = target == args.loss.ignore ? 0 : grad * error;
    }
    Out* out = args.out + row * args.out_step + column;
    if (is_inside(column + VECTOR - 1, width)) store(out, x);
    else
      EACH(i, VECTOR)
        if (column + i < width) out[i] = convert<Out>(x[i]);
  }
}
