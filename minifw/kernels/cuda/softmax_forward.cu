// softmax_forward: the softmax, or its logarithm, of each row.
//
// Reads   x (rows, width), contiguous, twice: the second time from the cache
// Writes  out (rows, width)
#include "softmax.cuh"

struct Args {
  const X* x;
  Out* out;
  int64 rows, width;
};

KERNEL(THREADS) {
  const int64 start = own_row() * args.width, width = own_width(args.rows, args.width);
  const Statistics row = row_statistics(args.x + start, width);
  const Value log_total = log(row.total), inverse_total = 1 / row.total;
  EACH_COLUMN(column, width) {
    auto x = load<Value, VECTOR>(args.x + start + column);
    EACH(i, VECTOR)
      x[i] = LOG ? x[i] - row.peak - log_total : fast_exp(x[i] - row.peak) * inverse_total;
    store(args.out + start + column, x);
  }
}
