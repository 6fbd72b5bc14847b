// From a flat position to each operand's offset. `Index` is 32 bits wide when every offset fits,
// because 64-bit division is several times slower.
#pragma once

template <int COUNT, int DIMS> struct Strides {
  int64 sizes[DIMS];
  int64 steps[COUNT][DIMS];

  INLINE void locate(Index position, Index (&offsets)[COUNT]) const {
    EACH(operand, COUNT) offsets[operand] = 0;
    EACH(reversed, DIMS) {
      const int dim = DIMS - 1 - reversed;
      const Index rest = dim == 0 ? 0 : position / Index(sizes[dim]);
      const Index coordinate = position - rest * Index(sizes[dim]);
      EACH(operand, COUNT) offsets[operand] += coordinate * Index(steps[operand][dim]);
      position = rest;
    }
  }
};
