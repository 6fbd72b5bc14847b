// Contiguous rows, divided into parts by their shape alone. Each part sums its own columns, and the
// parts are added in order, so the number of threads changes no bit.
#pragma once
#include "vectors.h"

struct Part {
  int64 width;
  Value* memory;  // a spare row, then a row for each sum

  INLINE Value* spare() const { return memory; }
  INLINE Value* sums(int which) const { return memory + (1 + which) * width; }
  INLINE void add(int which, const Value* row) const {
    Value* target = sums(which);
    ACROSS(i, width) target[i] += row[i];
  }
};

struct Rows {
  Value* workspace;  // (parts, spare, width)
  int64 count, width, per_part, spare;

  INLINE Part part(int64 index) const { return {width, workspace + index * spare * width}; }

  // work(row, the index of its first element, part)
  template <class Work> void each(const Work& work) const {
    in_parallel(ceil_div(count, per_part), [&](int64 index, int) {
      const Part own = part(index);
      if (spare) __builtin_memset(own.sums(0), 0, (spare - 1) * width * sizeof(Value));
      for (int64 row = index * per_part; row < least((index + 1) * per_part, count); ++row)
        work(row, row * width, own);
    });
  }

  void store_sums(int which, Value* target) const {
    if (!target) return;
    for (int64 index = 1; index * per_part < count; ++index)
      part(0).add(which, part(index).sums(which));
    __builtin_memcpy(target, part(0).sums(which), width * sizeof(Value));
  }
};
