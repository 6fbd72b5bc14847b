// What cross-entropy's two kernels share.
#pragma once
#include "softmax.cuh"

struct Loss {
  int64 ignore;
  float64 smoothing;
  IndexCheck check;

  // Of one row. An ignored row has loss 0.
  INLINE Value of(const Logits* logits, int64 width, int64 target, const Statistics& row) const {
    if (target == ignore || !check.passes(target, width)) return 0;
    const Value plain = row.peak - convert<Value>(logits[target]), share = smoothing;
    if (share == 0) return plain + log(row.total);
    return (1 - share) * plain + share * (row.peak - row.sum / width) + log(row.total);
  }
};
