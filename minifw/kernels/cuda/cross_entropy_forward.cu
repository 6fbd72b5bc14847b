// cross_entropy_forward: each row's -log softmax(logits)[target], with label smoothing.
//
// Reads   logits (rows, width), contiguous, once; target (rows,)
// Writes  losses (rows,); statistics (rows, 2): the peak and log(total), kept apart because their
//         sum would round away the second when the logits are large
//
// An ignored row has loss 0. The probabilities are never written.
#include "softmax.cuh"

struct Args {
  const Logits* logits;
  const int64* target;
  Value* losses;
  Value* statistics;
  int64 rows, width, ignore;
  float64 smoothing;
  IndexCheck check;
};

KERNEL(THREADS) {
  const Logits* logits = args.logits + own_row() * args.width;
  const Statistics row = row_statistics(logits, own_width(args.rows, args.width));
  if (own_row() >= args.rows || row_lane() != 0) return;

  const int64 target = args.target[own_row()];
  const Value log_total = log(row.total), smoothing = args.smoothing;
  Value loss = 0;
  if (target != args.ignore && args.check.passes(target, args.width)) {
    loss = row.peak - convert<Value>(logits[target]);
    if (smoothing != 0)
      loss = (1 - smoothing) * loss + smoothing * (row.peak - row.sum / args.width);
    loss += log_total;
  }
  args.losses[own_row()] = loss;
  args.statistics[2 * own_row()] = row.peak;
  args.statistics[2 * own_row() + 1] = log_total;
}
