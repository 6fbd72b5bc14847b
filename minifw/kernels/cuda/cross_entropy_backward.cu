// cross_entropy_backward: grad * (softmax(logits) - the smoothed one-hot target).
//
// Reads   grad, target (rows,); logits (rows, width), contiguous, once; statistics (rows, 2)
// Writes  out (rows, width), zero in ignored rows. The logits are left as they are.
#include "softmax.cuh"

struct Args {
  const Grad* grad;
  const Logits* logits;
  const int64* target;
  const Value* statistics;
  Out* out;
  int64 rows, width, ignore;
  float64 smoothing;
};

KERNEL(THREADS) {
  const int64 row = own_row(), start = row * args.width;
  if (row >= args.rows) return;
  const int64 target = args.target[row];
  const Value grad = convert<Value>(args.grad[row]);
  const Value peak = args.statistics[2 * row], log_total = args.statistics[2 * row + 1];
  const Value spread = Value(args.smoothing) / args.width,
              on_target = 1 - Value(args.smoothing) + spread;
  EACH_COLUMN(column, args.width) {
    auto x = load<Value, VECTOR>(args.logits + start + column);
    EACH(i, VECTOR) {
      const Value error =
          fast_exp(x[i] - peak - log_total) - (column + i == target ? on_target : spread);
      x[i] = target == args.ignore ? 0 : grad * error;
    }
    store(args.out + start + column, x);
  }
}
