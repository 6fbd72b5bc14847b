// cross_entropy_forward: each row's -log softmax(logits)[target], with label smoothing.
//
// Reads   logits (rows, width), `step` apart, once; target (rows,)
// Writes  losses (rows,); statistics (rows, 2): the peak and log(total), kept apart because their
//         sum would round away the second when the logits are large
//
// The probabilities are never written.
#include "cross_entropy.cuh"

struct Args {
  const Logits* logits;
  const int64* target;
  Value* losses;
  Value* statistics;
  int64 rows, width, step;
  Loss loss;
};

KERNEL(THREADS) {
  const Logits* logits = args.logits + own_row() * args.step;
  const Statistics row = row_statistics(logits, own_width(args.rows, args.width));
  if (own_row() >= args.rows || row_lane() != 0) return;
  args.losses[own_row()] = args.loss.of(logits, args.width, args.target[own_row()], row);
  args.statistics[2 * own_row()] = row.peak;
  args.statistics[2 * own_row() + 1] = log(row.total);
}
