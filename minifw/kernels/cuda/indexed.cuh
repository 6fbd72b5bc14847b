// What the indexed kernels share. Their operands are a table, its values, and then INDICES tensors
// of indices, each for one of the table's dimensions. All may have any strides.
#pragma once
#include "strided.cuh"

constexpr int OPERANDS = 2 + INDICES;

struct Place {
  Index offset, row;  // in the table's memory, and among all combinations of indices
  bool is_valid;
};

struct Indices {
  const Id* tensors[INDICES];
  int64 sizes[INDICES], steps[INDICES];  // of the table
  IndexCheck check;

  INLINE Place place_at(const Index (&offsets)[OPERANDS]) const {
    Place place = {offsets[0], 0, true};
    EACH(i, INDICES) {
      int64 index = tensors[i][offsets[2 + i]];
      if (WRAPS && index < 0 && index >= -sizes[i]) index += sizes[i];
      place.is_valid &= check.passes(index, sizes[i]);
      place.offset += Index(index) * Index(steps[i]);
      place.row = place.row * Index(sizes[i]) + Index(index);
    }
    return place;
  }
};
