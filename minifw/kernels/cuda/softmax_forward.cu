// softmax_forward: the softmax, or its logarithm, of each row.
//
// Reads   x (rows, width), contiguous; unless a row FITS, twice: the second time from the cache
// Writes  out (rows, width)
#include "softmax.cuh"

struct Args {
  const X* x;
  Out* out;
  int64 rows, width;
};

INLINE void in_registers(const X* row, Out* out, int width) {
  Values x[HELD];
  Value peak = lowest<Value>(), total = 0;
  EACH_HELD(pack, width) x[pack] = load<Value, VECTOR>(row + held_column(pack));
  EACH_HELD(pack, width) EACH(i, VECTOR) peak = fmax(peak, x[pack][i]);
  peak = across_row(peak, [](Value x, Value y) { return fmax(x, y); });
  EACH_HELD(pack, width) EACH(i, VECTOR) {
    const Value weight = fast_exp(x[pack][i] - peak);
    total += weight;
    x[pack][i] = LOG ? x[pack][i] - peak : weight;
  }
  total = row_sum(total);
  const Value log_total = log(total), inverse_total = 1 / total;
  EACH_HELD(pack, width) {
    EACH(i, VECTOR) x[pack][i] = LOG ? x[pack][i] - log_total : x[pack][i] * inverse_total;
    store(out + held_column(pack), x[pack]);
  }
}

KERNEL(THREADS) {
  const int64 start = own_row() * args.width, width = own_width(args.rows, args.width);
  if constexpr (FITS) return in_registers(args.x + start, args.out + start, width);
  const Statistics row = row_statistics(args.x + start, width);
  const Value log_total = log(row.total), inverse_total = 1 / row.total;
  EACH_COLUMN(column, width) {
    auto x = load<Value, VECTOR>(args.x + start + column);
    EACH(i, VECTOR)
      x[i] = LOG ? x[i] - row.peak - log_total : fast_exp(x[i] - row.peak) * inverse_total;
    store(args.out + start + column, x);
  }
}
