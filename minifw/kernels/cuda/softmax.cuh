// What softmax and cross-entropy share. Rows stream from memory, so they may have any length.
#pragma once
#include "rows.cuh"
#include "scalar.cuh"

using Values = Pack<Value, VECTOR>;

#define EACH_COLUMN(column, width) \
  for (int64 column = row_lane() * VECTOR; column < (width); column += ROW_THREADS * VECTOR)

// A thread past the last row sees an empty one, and so still reaches the barriers.
INLINE int64 own_width(int64 rows, int64 width) { return own_row() < rows ? width : 0; }

// A RAGGED row is part of a longer one, and its last access reaches past its end.
INLINE bool is_inside(int64 column, int64 width) { return !RAGGED || column < width; }

struct Statistics {
  Value peak;   // the largest element
  Value total;  // the sum of exp(x - peak)
  Value sum;    // the sum of x
};

// A row that FITS stays in registers, in this many accesses a thread, whatever its length.
constexpr int HELD = 32 / VECTOR;

INLINE int held_column(int pack) { return (pack * ROW_THREADS + row_lane()) * VECTOR; }
#define EACH_HELD(pack, width) \
  EACH(pack, HELD)             \
    if (held_column(pack) < (width))

// One pass: the running total is rescaled whenever the peak rises.
template <class T> INLINE Statistics row_statistics(const T* row, int64 width) {
  // While every element so far is -inf, shifting by the peak would make NaN.
  const auto shift_for = [](Value peak) { return peak == lowest<Value>() ? Value(0) : peak; };
  Value peak = lowest<Value>(), total = 0, sum = 0;
#pragma unroll 4
  EACH_COLUMN(column, width) {
    auto x = load<Value, VECTOR>(row + column);
    EACH(i, VECTOR) {
      if (is_inside(column + i, width)) sum += x[i];
      else x[i] = lowest<Value>();
    }
    const Value earlier = peak;
    EACH(i, VECTOR) peak = fmax(peak, x[i]);
    total *= fast_exp(earlier - shift_for(peak));
    EACH(i, VECTOR) total += fast_exp(x[i] - shift_for(peak));
  }
  const Value row_peak = across_row(peak, [](Value x, Value y) { return fmax(x, y); });
  return {row_peak, row_sum(total * fast_exp(peak - shift_for(row_peak))), row_sum(sum)};
}
