// What the norm's two kernels share: a row held in its threads' registers, and its statistics.
#pragma once
#include "philox.cuh"
#include "rows.cuh"

constexpr int PACKS = (WIDTH / VECTOR + ROW_THREADS - 1) / ROW_THREADS;
using Values = Pack<Value, VECTOR>;

INLINE int column_of(int pack) { return (pack * ROW_THREADS + row_lane()) * VECTOR; }
INLINE bool in_row(int pack) {
  return WIDTH % (ROW_THREADS * VECTOR) == 0 || column_of(pack) < WIDTH;
}

// Turn h into (h - mean) / deviation, and return 1 / deviation. Packs past the row stay zero.
// The variance is that of the centred values: E[h^2] - E[h]^2 would cancel.
INLINE Value normalise(Values (&h)[PACKS], Value eps) {
  if (!RMS) {
    Value sum = 0;
    EACH(pack, PACKS)
      EACH(i, VECTOR) sum += h[pack][i];
    const Value mean = row_sum(sum) / WIDTH;
    EACH(pack, PACKS)
      if (in_row(pack))
        EACH(i, VECTOR) h[pack][i] -= mean;
  }
  Value squares = 0;
  EACH(pack, PACKS)
    EACH(i, VECTOR) squares += h[pack][i] * h[pack][i];
  const Value inverse_deviation = rsqrt(row_sum(squares) * (Value(1) / WIDTH) + eps);
  EACH(pack, PACKS)
    if (in_row(pack))
      EACH(i, VECTOR) h[pack][i] *= inverse_deviation;
  return inverse_deviation;
}
